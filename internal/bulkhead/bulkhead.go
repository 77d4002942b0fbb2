// Package bulkhead is the layer that limits the concurrent requests of each circuit.
package bulkhead

import (
	"errors"
	"net/http"
	"sync/atomic"

	"github.com/caddybreaker/caddy-breaker/internal/attempt"
	"github.com/caddybreaker/caddy-breaker/internal/limiter"
	"github.com/caddybreaker/caddy-breaker/internal/refusal"
)

// full is the reason of this layer's refusals.
var full = refusal.NewReason("bulkhead_full", http.StatusServiceUnavailable, "connection_limit_reached",
	"The service is too busy. Try again later.")

// Settings are one directive's rules for its bulkhead.
type Settings struct {
	Policy limiter.Policy
	Judge  *attempt.Judge
	// Shadow lets through, at once, what would have waited or been refused.
	Shadow bool
}

// State is what outlives a config.
type State struct {
	*limiter.Pool
	refused atomic.Uint64
}

// NewState returns a State with every slot free.
func NewState() *State { return &State{Pool: limiter.NewPool()} }

// Refused returns how many requests were refused, or would have been under shadow.
func (s *State) Refused() uint64 { return s.refused.Load() }

// Layer puts a bulkhead around next. keyOf gives a request's circuit.
func Layer(settings Settings, state *State, keyOf func(*http.Request) string, next attempt.Handler) attempt.Handler {
	if settings.Shadow {
		settings.Policy.Queue, settings.Policy.NoPause = 0, true
	}
	return &layer{settings, state, keyOf, next}
}

type layer struct {
	Settings
	state *State
	keyOf func(*http.Request) string
	next  attempt.Handler
}

func (l *layer) Serve(x *attempt.Exchange) *attempt.Outcome {
	slot, err := l.state.Acquire(x.Context(), l.keyOf(x.R), &l.Policy)
	switch {
	case errors.Is(err, limiter.ErrFull) || errors.Is(err, limiter.ErrWaitedTooLong):
		l.state.refused.Add(1)
		if !l.Shadow {
			return attempt.Refuse(full, 0)
		}
		return l.next.Serve(x)
	case err != nil && !l.Shadow:
		return x.Interrupted()
	}

	h := &holder{slot: slot, judge: l.Judge}
	defer h.slot.Release()
	x.Watchers = append(x.Watchers, h)
	outcome := l.next.Serve(x)
	h.observe(outcome)
	return outcome
}

// holder is a request with a slot.
type holder struct {
	slot     limiter.Slot
	judge    *attempt.Judge
	observed bool
}

// Committed gives an upgraded connection's slot back: it may stay open for days.
func (h *holder) Committed(o *attempt.Outcome) {
	h.observe(o)
	if o.Upgraded() {
		h.slot.Release()
	}
}

func (h *holder) observe(o *attempt.Outcome) {
	if h.observed {
		return
	}
	h.observed = true
	switch o.Kind {
	case attempt.TimedOut, attempt.Left:
		h.slot.Observe(o.Waited, limiter.TimedOut)
	case attempt.Unreachable, attempt.Broken:
		h.slot.Observe(o.Waited, limiter.Failed)
	case attempt.Answered:
		result := limiter.Answered
		if h.judge.Rejects(o) {
			result = limiter.Failed
		}
		h.slot.Observe(o.Waited, result)
	case attempt.Expired, attempt.BadRequest, attempt.Refused, attempt.Replaced: // nothing about the upstream
	}
}
