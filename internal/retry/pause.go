package retry

import (
	"net/http"
	"time"

	"github.com/caddybreaker/caddy-breaker/internal/attempt"
	"github.com/caddybreaker/caddy-breaker/internal/wait"
)

// longestPause is the default cooldown: an outage that lasts longer is better
// served by an open circuit.
const longestPause = time.Second

// Pause keeps new requests back while those before them find out whether their
// failures are a blip or an outage. It goes in front of the circuit, which then
// admits them to an upstream that is back, or refuses them. It fails none itself.
func Pause(settings *Settings, budget *Budget, next attempt.Handler) attempt.Handler {
	return &pause{layer{settings, budget, next}}
}

type pause struct{ layer }

func (p *pause) Serve(x *attempt.Exchange) *attempt.Outcome {
	s := p.budget.streaks.of(x.R, p.KeyOf)
	// A write may be what succeeds, and a pause must leave time for the answer.
	if s != nil && attempt.IsIdempotent(x.R.Method) && x.HasTime(2*p.pauseLength()) {
		// The request has a limit of its own, since one streak can follow another.
		for ends := time.Now().Add(p.pauseLength()); time.Now().Before(ends) && s.pauses(p.beat()); {
			if !wait.For(x.Context(), p.nap(ends)) {
				return x.Interrupted()
			}
		}
	}
	return p.next.Serve(x)
}

// beat is the time scale of pioneers, and of the waits for them. Those are
// jittered too, so that an upstream that is back doesn't get everyone at once.
func (s *Settings) beat() time.Duration { return min(s.Backoff.Base, longestPause/10) }

// pauseLength lets the requests that began a streak run out of retries.
func (s *Settings) pauseLength() time.Duration {
	length := s.beat()
	for n := 1; n < s.Attempts && length < longestPause; n++ {
		length += min(s.Backoff.ceiling(n), longestPause)
	}
	return min(length, longestPause)
}

// pauseAfter returns how long new requests may pause for a failure like o. A 500
// may be one page's and a 429 one client's, and others shouldn't wait for those.
func (s *Settings) pauseAfter(o *attempt.Outcome) time.Duration {
	if o.Kind == attempt.Answered && o.Status <= http.StatusInternalServerError {
		return 0
	}
	return s.pauseLength()
}
