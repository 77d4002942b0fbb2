package caddybreaker

import (
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddybreaker/caddy-breaker/internal/attempt"
	"github.com/caddybreaker/caddy-breaker/internal/bulkhead"
	"github.com/caddybreaker/caddy-breaker/internal/fallback"
	"github.com/caddybreaker/caddy-breaker/internal/idempotency"
	"github.com/caddybreaker/caddy-breaker/internal/refusal"
	"github.com/caddybreaker/caddy-breaker/internal/retry"
	"github.com/caddybreaker/caddy-breaker/internal/stale"
)

// A chain is the way of a request through the directives that apply to it, to one proxy.
type chain struct {
	proxy        *attempt.Proxy
	totalTimeout time.Duration
	layers       attempt.Handler
	refusals     *refusal.Writer
	nearest      *route
	hasAccessLog bool
	runsKeysOnce bool
}

func (c *chain) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	x := c.proxy.NewExchange(w, r, next, c.totalTimeout)
	defer x.Close()
	report := newReport(x, c.nearest)
	defer report.publish(c.hasAccessLog)

	var pin func()
	if c.runsKeysOnce && idempotency.HasKey(r) {
		pin = preparePin(r)
	}
	outcome := c.layers.Serve(x)
	if pin != nil {
		pin()
	}
	if outcome.Kind == attempt.Refused {
		return c.refusals.Write(w, r, outcome.Refusal)
	}
	return x.Deliver(outcome)
}

// newChain stacks the layers of some directives, the nearest last.
func newChain(proxy *attempt.Proxy, proxyName string, covers []*cover) *chain {
	p := newPlan(covers)
	// Outermost first. A layer that is off adds nothing.
	order := []func(next attempt.Handler) attempt.Handler{
		p.fallback,
		p.stale,
		attempt.TurningAway,
		p.idempotency,
		p.lookouts,
		p.bulkheads,
		p.pause,
		p.circuits,
		p.retry,
		p.claim,
	}
	layers := attempt.Timeout(p.timeout) // calls the proxy
	for _, around := range slices.Backward(order) {
		layers = around(layers)
	}

	nearest := p.all[0]
	return &chain{
		proxy: proxy, totalTimeout: p.totalTimeout, layers: layers,
		refusals: refusal.NewWriter(proxyName, nearest.ErrorRoutes),
		nearest:  nearest.route, hasAccessLog: nearest.server.Logs != nil, runsKeysOnce: p.once != nil,
	}
}

// A plan merges directives. Each has its own circuits and bulkhead. The shortest
// timeouts hold, and of each other layer only the nearest, so that retries don't multiply.
type plan struct {
	all, enforced         []*cover // the nearest first; enforced leaves out shadow
	once                  *cover   // the nearest with idempotency, or nil
	timeout, totalTimeout time.Duration
}

func newPlan(covers []*cover) *plan {
	p := &plan{all: slices.Clone(covers)}
	slices.Reverse(p.all)
	for _, c := range p.all {
		if !c.directive.Shadow {
			p.enforced = append(p.enforced, c)
			p.timeout = shorter(p.timeout, c.directive.settings.circuit.Timeout)
			p.totalTimeout = shorter(p.totalTimeout, c.directive.settings.totalTimeout)
		}
	}
	p.once = p.nearestWith(func(s *settings) bool { return s.idempotency != nil })
	return p
}

func (p *plan) fallback(next attempt.Handler) attempt.Handler {
	c := p.nearestWith(func(s *settings) bool { return s.fallback != nil })
	if c == nil {
		return next
	}
	s := *c.directive.settings.fallback
	if s.Resend != nil {
		s.Resend = new(p.resendOf(c))
	}
	if p.once != nil {
		s.Pinned = idempotency.HasKey
	}
	return fallback.Layer(s, &c.route.counts.fallbacks, next)
}

func (p *plan) stale(next attempt.Handler) attempt.Handler {
	c := p.nearestWith(func(s *settings) bool { return s.stale != nil })
	if c == nil {
		return next
	}
	return stale.Layer(c.route.staleSettings, c.route.copies, next)
}

func (p *plan) idempotency(next attempt.Handler) attempt.Handler {
	c := p.once
	if c == nil {
		return next
	}
	s := *c.directive.settings.idempotency
	s.Scope, s.Logger, s.Resend = c.route.breaker, c.route.app.logger, p.resendOf(c)
	s.Required = p.nearestWith(func(s *settings) bool { return s.idempotency != nil && s.idempotency.Required }) != nil
	return idempotency.Layer(&s, c.route.records, &c.route.counts.idempotency, next)
}

// lookouts let an open circuit answer at once, without a wait in a bulkhead's queue or a pause.
func (p *plan) lookouts(next attempt.Handler) attempt.Handler {
	if p.nearestWith(func(s *settings) bool { return s.bulkhead != nil || s.retry != nil }) != nil {
		for _, c := range p.enforced {
			next = c.route.circuits.Lookout(next)
		}
	}
	return next
}

func (p *plan) bulkheads(next attempt.Handler) attempt.Handler {
	for _, c := range p.all {
		if s := c.directive.settings.bulkhead; s != nil {
			next = bulkhead.Layer(*s, c.route.bulkhead, c.route.circuits.KeyOf, next)
		}
	}
	return next
}

func (p *plan) circuits(next attempt.Handler) attempt.Handler {
	for _, c := range p.all {
		next = c.route.circuits.Layer(next)
	}
	return next
}

func (p *plan) pause(next attempt.Handler) attempt.Handler { return p.ofRetry(retry.Pause, next) }

func (p *plan) retry(next attempt.Handler) attempt.Handler { return p.ofRetry(retry.Layer, next) }

// ofRetry adds one of the two layers of retry, which stand on both sides of the circuits.
func (p *plan) ofRetry(layer func(*retry.Settings, *retry.Budget, attempt.Handler) attempt.Handler, next attempt.Handler) attempt.Handler {
	c := p.nearestWith(func(s *settings) bool { return s.retry != nil })
	if c == nil {
		return next
	}
	s := *c.directive.settings.retry
	s.Resend, s.KeyOf = p.resendOf(c), p.keysOf
	return layer(&s, c.route.budget, next)
}

// keysOf tells requests apart that differ in any of their circuits.
func (p *plan) keysOf(r *http.Request) string {
	var keys strings.Builder
	for _, c := range p.enforced {
		keys.WriteString(c.route.circuits.KeyOf(r) + "\x00")
	}
	return keys.String()
}

// claim takes an idempotency key only for a request that is about to leave.
func (p *plan) claim(next attempt.Handler) attempt.Handler {
	if p.once == nil {
		return next
	}
	return idempotency.Gate(next)
}

// resendOf is c's rule for sending a request again, on which the layers have to agree.
func (p *plan) resendOf(c *cover) attempt.Resend {
	resend := c.directive.settings.resend
	for _, other := range p.enforced {
		resend.Add(&other.directive.settings.resend)
	}
	return resend
}

func (p *plan) nearestWith(has func(*settings) bool) *cover {
	for _, c := range p.enforced {
		if has(c.directive.settings) {
			return c
		}
	}
	return nil
}

// shorter compares two limits, of which zero is none.
func shorter(a, b time.Duration) time.Duration {
	if a == 0 || b == 0 {
		return max(a, b)
	}
	return min(a, b)
}
