package caddybreaker

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddybreaker/caddy-breaker/internal/keys"
	"github.com/caddybreaker/caddy-breaker/internal/routes"
)

// routeName is how a route is known: to people by breaker and label, and to the
// next config by its identity too, since a new namesake changes the label.
type routeName struct {
	breaker, label string
	identity       identity
}

// identity is the same for covers that share their circuits, such as one proxy
// on a site's two ports, and differs for all others.
type identity struct {
	breaker, matchers string
	key               keys.Source
	upstreams         string
	site              string // only where placeholders can make the upstreams differ by site
	twin              int    // counts covers of one site that agree in all the rest
}

func (id identity) longLabel() string { return id.matchers + " -> " + id.upstreams }

func identityOf(c *cover) identity {
	id := identity{
		breaker: cmp.Or(c.directive.Name, c.Site), matchers: c.Route,
		key: c.directive.settings.circuit.Key, upstreams: routes.Upstreams(c.Guard),
	}
	if strings.ContainsAny(id.upstreams, "{(") {
		id.site = c.Site
	}
	return id
}

// nameRoutes names each cover's route, and gives each identity a label of its
// own: the matchers, then what it takes to tell namesakes apart.
func nameRoutes(covers []*cover) []routeName {
	type onSite struct {
		server *caddyhttp.Server
		site   string
		identity
	}
	names := make([]routeName, len(covers))
	twins := make(map[onSite]int, len(covers))
	namesakes := make(map[[2]string][]int, len(covers)) // places in names, by breaker and matchers
	for i, c := range covers {
		id := identityOf(c)
		place, name := onSite{c.server, c.Site, id}, [2]string{id.breaker, id.matchers}
		id.twin = twins[place]
		twins[place]++
		names[i], namesakes[name] = routeName{id.breaker, id.matchers, id}, append(namesakes[name], i)
	}
	for _, group := range namesakes {
		if slices.ContainsFunc(group, func(i int) bool { return names[i].identity != names[group[0]].identity }) {
			labelApart(names, group)
		}
	}
	return names
}

// labelApart adds the upstreams to the labels of namesakes, and a number where those are the same too.
func labelApart(names []routeName, group []int) {
	labels, alike := make(map[identity]string), make(map[string]int)
	for _, i := range group {
		id := names[i].identity
		if labels[id] == "" {
			labels[id] = id.longLabel()
			if alike[id.upstreams]++; alike[id.upstreams] > 1 {
				labels[id] += fmt.Sprintf(" #%d", alike[id.upstreams])
			}
		}
		names[i].label = labels[id]
	}
}
