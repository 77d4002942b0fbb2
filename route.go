package caddybreaker

import (
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/caddybreaker/caddy-breaker/breaker"
	"github.com/caddybreaker/caddy-breaker/internal/api"
	"github.com/caddybreaker/caddy-breaker/internal/attempt"
	"github.com/caddybreaker/caddy-breaker/internal/bulkhead"
	"github.com/caddybreaker/caddy-breaker/internal/circuit"
	"github.com/caddybreaker/caddy-breaker/internal/idempotency"
	"github.com/caddybreaker/caddy-breaker/internal/retry"
	"github.com/caddybreaker/caddy-breaker/internal/stale"
)

// maxResetsReported is how many of a route's circuits one reset reports one by
// one. The reset's own event has the count.
const maxResetsReported = 100

// A route is one proxy under one directive, in one config.
type route struct {
	routeName
	layerState
	app           *App
	settings      *settings
	circuits      *circuit.Route
	staleSettings *stale.Settings
	records       idempotency.Store // nil without idempotency
}

// layerState is what a route's layers carry from one config to the next, beside its circuits.
type layerState struct {
	budget   *retry.Budget
	bulkhead *bulkhead.State
	copies   *stale.Copies // nil without stale, which frees them when it is turned off
	counts   *routeCounts
}

type routeCounts struct {
	transitions [breaker.HalfOpen + 1]atomic.Uint64 // by the new state
	fallbacks   atomic.Uint64
	idempotency idempotency.Counts
	resets      atomic.Uint64 // circuits closed by the latest reset
}

// newRoute carries on the state of earlier, if that is not nil.
func newRoute(name routeName, s *settings, earlier *route, app *App) (*route, error) {
	if earlier == nil {
		earlier = &route{layerState: layerState{budget: new(retry.Budget), bulkhead: bulkhead.NewState(), counts: new(routeCounts)}}
	}
	r := &route{routeName: name, layerState: earlier.layerState, app: app, settings: s}
	if s.stale == nil {
		r.copies = nil
	} else if r.staleSettings = new(*s.stale); r.copies == nil {
		r.copies = stale.NewCopies()
	}

	if s.idempotency != nil {
		r.records = app.disk
	}
	if m := app.fleet; m != nil {
		if s.idempotency != nil && s.store != storeDisk {
			r.records = m.records
		}
		if s.stale != nil {
			r.staleSettings.Shared = m.copies.For(name.breaker, name.label)
		}
	}

	place := circuit.Place{
		RouteName: attempt.RouteName{Breaker: name.breaker, Label: name.label},
		Holds:     app.process.holds.View(name.breaker, name.label, name.identity.matchers, name.identity.longLabel()),
		Listen:    r.listen,
	}
	var err error
	r.circuits, err = circuit.NewRoute(s.circuit, place, earlier.circuits)
	return r, err
}

func (r *route) listen(table circuit.Table) []breaker.Option {
	if m := r.app.fleet; m != nil {
		return m.client.Options(r.fleetName(table), r.report)
	}
	return []breaker.Option{breaker.OnTransition(r.report)}
}

var transitionEvents = [...]string{breaker.Open: api.EventOpened, breaker.HalfOpen: api.EventHalfOpened, breaker.Closed: api.EventClosed}

func (r *route) report(t breaker.Transition) {
	r.counts.transitions[t.To].Add(1)
	if t.Cause == breaker.CauseReset && r.counts.resets.Add(1) > maxResetsReported {
		return
	}
	event := api.Event{
		Name: transitionEvents[t.To], Cause: t.Cause, Shadow: r.circuits.Shadow,
		Selector: api.Selector{Breaker: new(r.breaker), Route: new(r.label), Key: new(t.Code)},
	}
	if t.To == breaker.Open {
		r.app.record(event, zap.Duration("cooldown", t.Wait))
	} else {
		r.app.record(event)
	}
}

// reset forgets the circuit of a key, or all of them for nil, and returns how
// many had anything to forget.
func (r *route) reset(key *string) int {
	r.counts.resets.Store(0)
	if key == nil {
		return r.circuits.ResetAll()
	}
	return r.circuits.Reset(*key)
}

func (r *route) totals() api.Totals {
	return api.Totals{
		Succeeded: r.circuits.Verdicts[attempt.Success].Load(), Failed: r.circuits.Verdicts[attempt.Failure].Load(),
		Refused: r.circuits.Refused.Load() + r.bulkhead.Refused(), Unguarded: r.circuits.Unguarded(),
	}
}
