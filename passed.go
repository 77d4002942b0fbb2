package caddybreaker

import (
	"net/http"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddybreaker/caddy-breaker/internal/fallback"
	"github.com/caddybreaker/caddy-breaker/internal/routes"
)

// passedVar is the request variable that holds a *passed.
const passedVar = "circuit_breaker.passed"

// passed lists the directives that a request has been through, the last first.
//
// A request can also turn aside, into a fallback or into handle_errors. The
// directives behind it don't cover the proxies there, so its list starts anew,
// with an entry that has no directive and says what it may still do.
type passed struct {
	directive *Handler
	earlier   *passed
	fallback  *fallback.Run // it is in this fallback
	pinned    bool          // it has an idempotency key
}

// mayProxy reports whether a request may go to another proxy, and prepares it
// for one that is a standby.
func (p *passed) mayProxy(r *http.Request, proxy *reverseproxy.Handler) bool {
	for p != nil && p.earlier != nil {
		p = p.earlier
	}
	switch {
	case p == nil || p.directive != nil || routes.IsForwardAuth(proxy):
		return true
	case p.pinned:
		return routes.OnlyReads(proxy) || r.Method == http.MethodGet
	default:
		return p.fallback.Standby(r)
	}
}

// lastPassed returns nil for a request that has passed no directive.
func lastPassed(r *http.Request) *passed {
	last, _ := caddyhttp.GetVar(r.Context(), passedVar).(*passed)
	return last
}

// replacePassed gives r the list during now, and after when end is called. By then a
// proxy has run, whose dial may still be reading the vars, so end doesn't write them.
func replacePassed(r *http.Request, during, after passed) (end func()) {
	caddyhttp.SetVar(r.Context(), passedVar, &during)
	return func() { *lastPassed(r) = after }
}

// preparePin returns what keeps a request with an idempotency key from the proxies in handle_errors.
func preparePin(r *http.Request) (pin func()) {
	return replacePassed(r, *lastPassed(r), passed{pinned: true})
}

func enterFallback(r *http.Request, run *fallback.Run) (leave func()) {
	return replacePassed(r, passed{fallback: run}, *lastPassed(r))
}
