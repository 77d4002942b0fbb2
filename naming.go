package caddybreaker

import (
	"cmp"
	"fmt"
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

// namer gives each identity a label of its own.
type namer struct {
	identities map[*cover]identity
	twins      map[siteIdentity]int
	namesakes  map[[2]string]int // identities, by breaker and matchers
	alike      map[[2]string]int // and by breaker and long label
	ordinals   map[identity]int  // each one's place among those alike, from 1
}

type siteIdentity struct {
	server *caddyhttp.Server
	site   string
	identity
}

func newNamer() *namer {
	return &namer{make(map[*cover]identity), make(map[siteIdentity]int), make(map[[2]string]int), make(map[[2]string]int), make(map[identity]int)}
}

func (n *namer) add(c *cover) {
	id := identity{
		breaker: cmp.Or(c.directive.Name, c.Site), matchers: c.Route,
		key: c.directive.settings.circuit.Key, upstreams: routes.Upstreams(c.Guard),
	}
	if strings.ContainsAny(id.upstreams, "{(") {
		id.site = c.Site
	}
	onSite := siteIdentity{c.server, c.Site, id}
	id.twin = n.twins[onSite]
	n.twins[onSite]++

	n.identities[c] = id
	if n.ordinals[id] == 0 {
		long := [2]string{id.breaker, id.longLabel()}
		n.namesakes[[2]string{id.breaker, id.matchers}]++
		n.alike[long]++
		n.ordinals[id] = n.alike[long]
	}
}

// of returns the matchers as the label, then what it takes to tell namesakes apart.
func (n *namer) of(c *cover) routeName {
	id := n.identities[c]
	name := routeName{id.breaker, id.matchers, id}
	if n.namesakes[[2]string{id.breaker, id.matchers}] == 1 {
		return name
	}
	name.label = id.longLabel()
	if ordinal := n.ordinals[id]; ordinal > 1 {
		name.label += fmt.Sprintf(" #%d", ordinal)
	}
	return name
}

// heritage finds the state that a new config's route carries on.
type heritage struct {
	byIdentity map[identity]*route
	byLabel    map[[2]string]*route
	made       map[identity]bool
}

func newHeritage(running []*route) *heritage {
	h := &heritage{make(map[identity]*route), make(map[[2]string]*route), make(map[identity]bool)}
	for _, r := range running {
		h.byIdentity[r.identity], h.byLabel[[2]string{r.breaker, r.label}] = r, r
	}
	return h
}

// routeFor returns a route, and whether it is the config's first with its state.
func (h *heritage) routeFor(name routeName, s *settings, app *App) (r *route, isFirst bool, err error) {
	earlier := h.byIdentity[name.identity]
	if same := h.byLabel[[2]string{name.breaker, name.label}]; earlier == nil && same != nil && same.identity.key == name.identity.key {
		earlier = same // only its upstreams have changed
	}
	r, err = newRoute(name, s, earlier, app)
	isFirst = !h.made[name.identity]
	h.byIdentity[name.identity], h.made[name.identity] = r, true
	return r, isFirst, err
}
