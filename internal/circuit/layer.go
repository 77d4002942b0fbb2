package circuit

import (
	"time"

	"github.com/caddybreaker/caddy-breaker/breaker"
	"github.com/caddybreaker/caddy-breaker/internal/api"
	"github.com/caddybreaker/caddy-breaker/internal/attempt"
	"github.com/caddybreaker/caddy-breaker/internal/keys"
	"github.com/caddybreaker/caddy-breaker/internal/refusal"
)

// Layer puts the route's circuits around next.
func (r *Route) Layer(next attempt.Handler) attempt.Handler { return &layer{r, next} }

type layer struct {
	*Route
	next attempt.Handler
}

func (l *layer) Serve(x *attempt.Exchange) (outcome *attempt.Outcome) {
	key := l.KeyOf(x.R)
	admitted, refused := l.admit(x, key)
	if refused.Reason != nil {
		outcome = l.refuse(x, key, admitted.state, refused)
		if !l.Shadow {
			return outcome
		}
		x.Report.Reason = refused.Name
		return l.next.Serve(x)
	}

	if x.Report.Reason == "" { // else an outer directive would have refused it
		l.report(x, key, admitted.state)
	}
	c := begin(l.Route, x, admitted)
	defer func() {
		if outcome == nil {
			c.abort()
		}
	}()
	outcome = l.next.Serve(x)
	c.settle(outcome)
	return outcome
}

func (r *Route) report(x *attempt.Exchange, key string, state breaker.State) {
	x.Report = attempt.Report{Route: &r.RouteName, Key: key, State: state}
}

func (r *Route) refuse(x *attempt.Exchange, key string, state breaker.State, why refusal.Refusal) *attempt.Outcome {
	r.Refused.Add(1)
	r.report(x, key, state)
	return attempt.Refuse(why.Reason, why.Wait)
}

// admission is a permit and the circuit that gave it.
type admission struct {
	permit breaker.Permit // inert for a circuit that is held closed
	key    string
	state  breaker.State
	onPage bool // the permit is for the probe of a broken endpoint under key
}

// heldWait is the Retry-After of a hold with no end in sight.
const heldWait = 30 * time.Second

func heldRefusal(hold *api.Hold) refusal.Refusal {
	if hold.Until.IsZero() {
		return refusal.Refusal{Reason: reasonHeld, Wait: heldWait}
	}
	return refusal.Refusal{Reason: reasonHeld, Wait: time.Until(hold.Until)}
}

// admit returns a refusal with a nil Reason if the request may go ahead.
func (r *Route) admit(x *attempt.Exchange, key string) (a admission, refused refusal.Refusal) {
	a.key = key
	if hold := r.holdOn(key, x.R); hold != nil {
		if a.state = stateOf(hold); a.state == breaker.Open {
			refused = heldRefusal(hold)
		}
		return a, refused
	}

	// A probe can be wasted by an upload that stalls or by an endpoint that is broken.
	kind := func() string {
		if x.R.ContentLength != 0 {
			return "upload"
		}
		return keys.EndpointOf(x.R)
	}

	ask := func(table *breaker.Breaker, code string) bool {
		var ok bool
		a.permit, ok = table.AllowKind(code, kind)
		switch wait := a.permit.RetryAfter(); {
		case ok && !a.permit.IsProbe():
			a.state = breaker.Closed
		case ok:
			a.state = breaker.HalfOpen
		case wait > 0:
			a.state, refused = breaker.Open, refusal.Refusal{Reason: reasonOpen, Wait: wait}
		default:
			if a.state, refused.Reason = table.State(code), reasonOpen; a.state == breaker.Closed {
				refused.Reason = reasonRamp
			}
		}
		return ok
	}

	if !r.pages.Empty() {
		switch {
		case !ask(r.pages, pageOf(key, x.R)):
			return a, refused
		case !a.permit.IsProbe():
			a.permit.Success() // lets the record of an endpoint that has recovered expire
		case r.circuits.State(key) == breaker.Closed:
			a.onPage = true
			return a, refused
		default:
			a.permit.Release() // the wider outage comes first
		}
	}
	ask(r.circuits, key)
	return a, refused
}

// Lookout refuses at once what Layer would refuse anyway. It goes in front of a
// layer that can keep a request waiting.
func (r *Route) Lookout(next attempt.Handler) attempt.Handler { return &lookout{r, next} }

type lookout layer

func (l *lookout) Serve(x *attempt.Exchange) *attempt.Outcome {
	if !l.circuits.Empty() || !l.pages.Empty() || l.Holds.Any() {
		if refused := l.foresee(x); refused != nil {
			return refused
		}
	}
	return l.next.Serve(x)
}

// foresee returns the refusal that awaits a request, or nil.
func (r *Route) foresee(x *attempt.Exchange) *attempt.Outcome {
	key := r.KeyOf(x.R)
	if hold := r.holdOn(key, x.R); hold != nil {
		if stateOf(hold) == breaker.Open {
			return r.refuse(x, key, breaker.Open, heldRefusal(hold))
		}
		return nil
	}
	status, refused := refusing(r.circuits, key)
	if !refused && !r.pages.Empty() {
		status, refused = refusing(r.pages, pageOf(key, x.R))
	}
	if !refused {
		return nil
	}
	return r.refuse(x, key, status.State, refusal.Refusal{Reason: reasonOpen, Wait: time.Until(status.NextProbe)})
}
