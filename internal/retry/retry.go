// Package retry is the layer that sends a failed request again, when that can
// do no damage.
package retry

import (
	"math/rand/v2"
	"net/http"
	"time"

	"github.com/caddybreaker/caddy-breaker/internal/attempt"
	"github.com/caddybreaker/caddy-breaker/internal/wait"
)

// Settings are one directive's rules for retries.
type Settings struct {
	Attempts int
	Backoff  Backoff
	// Share is the budget: retries per request; negative for none.
	Share  float64
	Status attempt.Statuses
	attempt.Resend
	// KeyOf gives a request's circuit.
	KeyOf func(*http.Request) string
}

// Layer puts retries around next.
func Layer(settings *Settings, budget *Budget, next attempt.Handler) attempt.Handler {
	return &layer{settings, budget, next}
}

type layer struct {
	*Settings
	budget *Budget
	next   attempt.Handler
}

func (l *layer) Serve(x *attempt.Exchange) *attempt.Outcome {
	if l.Share > 0 {
		l.budget.countRequest(attempt.Now())
	}
	l.Prepare(x)
	r := &request{layer: l, x: x}
	x.Replacers = append(x.Replacers, r)
	defer r.leaveStreak()

	outcome := r.attempt()
	var lastAnswer *attempt.Outcome
	for (outcome.Kind != attempt.Answered || outcome.Held()) && r.MayReplace(outcome) && r.wait(outcome) && x.Rewind() {
		l.budget.Retries.Add(1)
		r.made++
		if outcome.Held() {
			outcome.Shelve()
			lastAnswer = outcome
		}
		if outcome = r.attempt(); !r.leavesAnswerTrue(outcome) {
			lastAnswer = nil
		}
	}
	// The upstream's own words tell the client more than our failure to get them again.
	if lastAnswer != nil && lastAnswer.Held() {
		return lastAnswer
	}
	return outcome
}

// request is one exchange's way through its attempts.
type request struct {
	*layer
	x      *attempt.Exchange
	streak *streak // from its first failure on, under a budget
	waits  int     // each ends in a retry, made or skipped
	made   int     // retries
}

func (r *request) attempt() *attempt.Outcome {
	o := r.next.Serve(r.x)
	switch {
	case r.failed(o):
		r.noteFailure(o)
	case o.Kind == attempt.Answered:
		if s := r.budget.streaks.of(r.x.R, r.KeyOf); s != nil {
			s.noteAnswer(o.Waited, r.beat())
		}
	}
	return o
}

func (r *request) noteFailure(o *attempt.Outcome) {
	if r.Share < 0 {
		return
	}
	first := r.streak == nil
	if first {
		r.streak = r.budget.streaks.join(r.KeyOf(r.x.R))
	}
	r.streak.noteFailure(first, r.pauseAfter(o))
}

func (r *request) leaveStreak() {
	if r.streak != nil {
		r.budget.streaks.leave(r.streak)
	}
}

func (r *request) failed(o *attempt.Outcome) bool {
	return o.Kind == attempt.Unreachable || o.Kind == attempt.Broken || o.Kind == attempt.TimedOut ||
		o.Kind == attempt.Answered && (r.Status.Has(o.Status) || r.Unprocessed.Has(o.Status))
}

// leavesAnswerTrue reports whether an attempt ended without an answer and left an
// earlier one true: "not processed" isn't, once a write may have arrived.
func (r *request) leavesAnswerTrue(o *attempt.Outcome) bool {
	return o.Kind == attempt.Unreachable || o.Kind == attempt.Broken && attempt.IsIdempotent(r.x.R.Method)
}

// attemptsLeft counts the proxy's own retries, which make the first attempt several.
func (r *request) attemptsLeft() int { return r.Attempts - max(1, r.x.Tries()-r.made) - r.waits }

// MayReplace reports whether o is worth a retry that can do no damage.
func (r *request) MayReplace(o *attempt.Outcome) bool {
	return r.failed(o) && r.attemptsLeft() > 0 && r.Allows(r.x, o) && r.x.CircuitsClosed()
}

// wait sits out the time before the next attempt, and reports whether to make it.
// While everyone's attempts fail, a timeout is not retried.
func (r *request) wait(o *attempt.Outcome) bool {
	hung := func() bool { return o.Kind == attempt.TimedOut && r.streak.allFail() }
	for paid := r.Share < 0; r.attemptsLeft() > 0; {
		r.waits++
		shortest, longest := o.RetryAfter(), o.RetryAfter()
		if shortest == 0 {
			shortest, longest = r.Backoff.before(r.waits, rand.Int64N), r.Backoff.ceiling(r.waits)
		}
		if shortest > r.Backoff.Cap || !r.x.HasTime(shortest) || hung() {
			return false
		}
		if paid = paid || r.budget.spend(attempt.Now(), r.Share); !paid {
			r.budget.Denied.Add(1)
			return false
		}
		latest := time.Now().Add(longest)
		next := stay
		for nap := shortest; next == stay; nap = r.nap(latest) {
			if !wait.For(r.x.Context(), nap) || !r.x.CircuitsClosed() || hung() {
				return false
			}
			next = r.advice(latest)
		}
		if next == send {
			return true
		}
	}
	return false
}

func (r *request) advice(latest time.Time) advice {
	if r.streak == nil || !r.x.HasTime(2*r.beat()) {
		return send
	}
	return r.streak.advise(latest, r.beat())
}

// nap is the time until a request that waits looks again. It keeps to latest, so
// that requests give up in the order in which they began.
func (s *Settings) nap(latest time.Time) time.Duration {
	nap := jitter(s.beat())
	if left := time.Until(latest); left > 0 {
		return min(nap, left)
	}
	return nap
}
