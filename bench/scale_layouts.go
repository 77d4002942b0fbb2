package main

import (
	"fmt"
	"net"
	"net/http"
	"strings"

	"github.com/caddybreaker/caddy-breaker/bench/internal/report"
	"github.com/caddybreaker/caddy-breaker/bench/internal/rig"
	"github.com/caddybreaker/caddy-breaker/bench/internal/wire"
)

const routeCount = 1000

// A layout is a way to write many guarded routes in a Caddyfile.
type layout struct {
	name, measure string
	once, each    string // the text for the site, and for each route
	ownSites      bool   // each route is a site
}

// In a layout, GUARD is a guarding, with its matcher before the dots.
var (
	withMatchers = layout{name: "matchers", measure: "1,000 directives with matchers", each: "GUARD PATH...\nreverse_proxy PATH UPSTREAM\n"}
	inHandles    = layout{name: "handles", measure: "1,000 directives in `handle` blocks", each: "handle PATH {\nGUARD...\nreverse_proxy UPSTREAM\n}\n"}
	layouts      = []layout{
		{name: "one", measure: "One directive over 1,000 proxies", once: "GUARD...\n", each: "reverse_proxy PATH UPSTREAM\n"},
		{name: "sites", measure: "1,000 sites", each: "GUARD...\nreverse_proxy UPSTREAM\n", ownSites: true},
		inHandles, withMatchers,
	}
)

// A guarding is what a layout has in the directive's place.
type guarding struct{ directive, rest string }

var (
	unguarded    = guarding{directive: "#"}
	varsOnly     = guarding{"vars", " a b"} // the least that any directive costs Caddy
	byDefault    = guarding{directive: "circuit_breaker"}
	everyLayerOn = guarding{"circuit_breaker", " {\n" + allLayers + "}"}
)

func routeRequest(i int) []byte { return wire.Request("GET", fmt.Sprintf("/route-%d/", i), 0) }

// write fills in the text for route i.
func (g guarding) write(text string, i int, upstream string) string {
	return strings.NewReplacer("GUARD", g.directive, "...", g.rest, "PATH", fmt.Sprintf("/route-%d/*", i), "UPSTREAM", upstream).Replace(text)
}

// directives returns n routes of one site.
func (l layout) directives(n int, g guarding, upstream string) string {
	texts := []string{g.write(l.once, 0, upstream)}
	for i := range n {
		texts = append(texts, g.write(l.each, i, upstream))
	}
	return strings.Join(texts, "")
}

// job loads n routes and answers one request.
func (l layout) job(n int, g guarding) job {
	sites := func(addr, upstream string) string {
		if !l.ownSites {
			return siteBlock(addr, l.directives(n, g, upstream))
		}
		_, port, _ := net.SplitHostPort(addr)
		route := l.directives(1, g, upstream)
		blocks := []string{siteBlock(addr, route)}
		for i := range n - 1 {
			blocks = append(blocks, siteBlock(fmt.Sprintf("site-%d.test:%s", i, port), route))
		}
		return strings.Join(blocks, "")
	}
	return job{sites, smallAnswers, sending(1, http.StatusOK, routeRequest)}
}

func (l layout) loadTime(r *rig.Rig, table *report.Table) error {
	millis, _, err := compare(r.Options, scaleRounds,
		l.job(routeCount, unguarded), l.job(routeCount, byDefault), l.job(routeCount, everyLayerOn), l.job(routeCount, varsOnly))
	if err != nil {
		return err
	}
	table.Add(costRow(l.measure+": time to load", "unguarded", "ms", millis[1], millis[0], report.AtMost(1.5)))
	table.Add(costRow("The same, every layer on", "unguarded", "ms", millis[2], millis[0], report.AtMost(1.5)))
	table.Add(costRow("Floor: `vars` in place of `circuit_breaker`", "unguarded", "ms", millis[3], millis[0], report.Target{}))
	return nil
}

// requestsAmongDirectives has `vars` on the other side, since Caddy's own work on a request grows with a site's routes.
func requestsAmongDirectives(r *rig.Rig, table *report.Table) error {
	var requests [][]byte
	for i := range routeCount {
		requests = append(requests, routeRequest(i*7%routeCount))
	}
	r.Cap(capMiB)
	r.Rounds = min(r.Rounds, scaleRounds)
	return throughput{
		measure: "Healthy GETs among " + withMatchers.measure,
		ours:    withMatchers.directives(routeCount, byDefault, "UPSTREAM"),
		peer:    site{"`vars` in their place", withMatchers.directives(routeCount, varsOnly, "UPSTREAM")},
		traffic: repeat(requests...), answer: smallAnswers(nil),
	}.run(r, table)
}
