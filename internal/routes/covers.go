package routes

import (
	"cmp"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// A Directive is a circuit_breaker handler.
type Directive interface {
	caddyhttp.MiddlewareHandler
	Scope() Scope
	FallbackRoutes() caddyhttp.RouteList
}

// Scope is what decides between directives that reach the same proxy.
type Scope struct {
	Name string // empty for the site's
	Site string // empty to take it from the routes
	Off  bool
}

// Overrides reports whether a nearer directive with s takes the place of one with other.
func (s Scope) Overrides(other Scope) bool { return s.Off || !other.Off && s.Name == other.Name }

// A Cover says that requests can pass a directive and then reach a guard.
type Cover struct {
	Directive Directive
	Guard     Guard
	// Site is the site's address, and SiteMatchers tell it from the server's others.
	Site         string
	SiteMatchers caddyhttp.MatcherSets
	// Route describes the matchers on the way.
	Route       string
	ErrorRoutes []*caddyhttp.HTTPErrorConfig
	nearness    nearness
}

// nearness ranks directives: the innermost, then the most specific, then the last.
type nearness struct{ depth, path, matchers, order int }

func (n nearness) compare(other nearness) int {
	return cmp.Or(n.depth-other.depth, n.path-other.path, n.matchers-other.matchers, n.order-other.order)
}

// CompareNearness orders two covers of one guard, the nearer last.
func CompareNearness(a, b *Cover) int { return a.nearness.compare(b.nearness) }
