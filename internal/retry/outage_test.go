package retry_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"testing"
	"time"

	"github.com/caddybreaker/caddy-breaker/breaker"
	"github.com/caddybreaker/caddy-breaker/internal/attempt"
)

// lead is the healthy time before a fault, which fills the budget.
const lead = time.Second

func downFor(length time.Duration) func(time.Duration, *http.Request) (attempt.Kind, time.Duration) {
	return func(at time.Duration, _ *http.Request) (attempt.Kind, time.Duration) {
		if at >= lead && at < lead+length {
			return attempt.Unreachable, ms
		}
		return attempt.Answered, 5 * ms
	}
}

func failed(r *result) bool  { return !r.good() }
func refused(r *result) bool { return r.outcome.Kind == attempt.Refused }
func paused(r *result) bool  { return r.calls > 0 && r.delay > 0 }

func TestABlipIsRiddenOut(t *testing.T) {
	for attempts, blip := range map[int]time.Duration{3: 200 * ms, 4: 600 * ms} {
		for _, rate := range []int{200, 1000} {
			t.Run(fmt.Sprintf("%s at %d a second", blip, rate), func(t *testing.T) {
				s := &site{attempts: attempts, answer: downFor(blip)}
				s.play(t, func() { s.steady(rate, lead+blip+200*ms, "/") })
				// One of the first four may have spent attempts before anyone could tell it to wait.
				if s.count(refused) > 0 || s.count(failed) > 4 {
					t.Errorf("%d failed, of which %d were refused", s.count(failed), s.count(refused))
				}
				for _, r := range s.requests {
					if paused(r) && r.at+r.delay > lead+blip+300*ms {
						t.Fatalf("the request from %s paused until %s", r.at, r.at+r.delay)
					}
				}
			})
		}
	}
}

func TestAnOutageOpensTheCircuitAfterFewCalls(t *testing.T) {
	for _, rate := range []int{100, 1000} {
		s := &site{attempts: 3, answer: downFor(time.Hour)}
		s.play(t, func() { s.steady(rate, lead+time.Second, "/") })
		if s.bad > 25 {
			t.Errorf("%d a second: %d calls to a dead upstream", rate, s.bad)
		}
		if late := s.count(func(r *result) bool { return r.at > lead+500*ms && (!refused(r) || r.took > 0) }); late > 0 {
			t.Errorf("%d a second: %d requests were not refused at once by then", rate, late)
		}
	}
}

func TestAHangOpensTheCircuitAfterOneTimeout(t *testing.T) {
	s := &site{attempts: 3, answer: func(time.Duration, *http.Request) (attempt.Kind, time.Duration) {
		return attempt.TimedOut, time.Second
	}}
	s.play(t, func() { s.steady(100, 2*time.Second, "/") })
	// A hundred are under way when the first times out.
	if retried := s.count(func(r *result) bool { return r.calls > 1 }); retried > 4 || s.bad > 120 {
		t.Errorf("%d timeouts were retried, and the upstream got %d calls", retried, s.bad)
	}
}

func TestRequestsThatComeOneByOneKeepTheirAttempts(t *testing.T) {
	s := &site{attempts: 3, rule: breaker.WithThreshold(1000), answer: downFor(time.Hour)}
	s.play(t, func() {
		time.Sleep(lead)
		s.steady(1, 5*time.Second, "/")
	})
	if s.bad != 15 || s.count(paused) > 0 {
		t.Errorf("%d calls and %d pauses, want 15 and none", s.bad, s.count(paused))
	}
}

// With the circuit out of the way, nothing else ends a pause.
func TestAPauseIsBounded(t *testing.T) {
	s := &site{attempts: 20, rule: breaker.WithThreshold(1e6), answer: downFor(time.Hour)}
	s.play(t, func() { s.steady(100, lead+2*time.Second, "/") })
	for _, r := range s.requests {
		if r.calls == 0 || r.delay > time.Second || r.at > lead+1100*ms && paused(r) {
			t.Fatalf("the request from %s made %d calls, the first after %s", r.at, r.calls, r.delay)
		}
	}
}

func TestAPauseIsBoundedWhenStreaksFollowEachOther(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	s := &site{attempts: 3, rule: breaker.WithThreshold(1e6), answer: func(at time.Duration, _ *http.Request) (attempt.Kind, time.Duration) {
		if at >= lead && random.Float64() < 0.97 {
			return attempt.Unreachable, ms
		}
		return attempt.Answered, 5 * ms
	}}
	s.play(t, func() { s.steady(500, 5*time.Second, "/") })
	if long := s.count(func(r *result) bool { return r.delay > 400*ms }); long > 0 || s.count(paused) == 0 {
		t.Errorf("%d requests paused, %d of them for over 400 ms", s.count(paused), long)
	}
}

func TestImpatientClientsDoNotOpenASlowCircuit(t *testing.T) {
	s := &site{attempts: 1, answer: func(_ time.Duration, r *http.Request) (attempt.Kind, time.Duration) {
		if r.URL.Path == "/impatient" {
			return attempt.Left, 6 * time.Second
		}
		return attempt.Answered, 10 * time.Second
	}}
	s.play(t, func() {
		s.steady(100, time.Second, append(slices.Repeat([]string{"/"}, 19), "/impatient")...)
		time.Sleep(6 * time.Second)
		s.steady(10, 2*time.Second, "/")
	})
	if n := s.count(refused); n > 0 {
		t.Errorf("%d were refused because five clients of a hundred left", n)
	}
}

func TestWhoPauses(t *testing.T) {
	// sendDuring sends one request just after a pioneer to /dead has failed.
	sendDuring := func(ctx func() context.Context, s *site, method, path string) (r *result) {
		s.attempts, s.answer = 3, func(_ time.Duration, r *http.Request) (attempt.Kind, time.Duration) {
			if r.URL.Path == "/dead" {
				return attempt.Unreachable, 0
			}
			return attempt.Answered, 0
		}
		s.play(t, func() {
			s.steady(1e6, 6*time.Microsecond, "/dead")
			r = s.send(ctx(), method, path)
		})
		return r
	}
	if r := sendDuring(context.Background, new(site), http.MethodGet, "/"); !paused(r) || !r.good() {
		t.Errorf("a GET was sent after %s and ended as %v, want a pause and an answer", r.delay, r.outcome.Kind)
	}
	for name, r := range map[string]*result{
		"a POST":            sendDuring(context.Background, new(site), http.MethodPost, "/"),
		"another key":       sendDuring(context.Background, &site{key: "endpoint"}, http.MethodGet, "/"),
		"near its deadline": sendDuring(context.Background, &site{total: 500 * ms}, http.MethodGet, "/"),
	} {
		if r.took > 0 || !r.good() {
			t.Errorf("%s took %s and ended as %v", name, r.took, r.outcome.Kind)
		}
	}
	leaving := func() context.Context {
		ctx, leave := context.WithCancel(context.Background())
		time.AfterFunc(ms/2, leave)
		return ctx
	}
	if r := sendDuring(leaving, new(site), http.MethodGet, "/"); r.calls > 0 || r.took != ms/2 || r.outcome.Kind != attempt.Left {
		t.Errorf("a client that left made %d calls, and ended as %v after %s", r.calls, r.outcome.Kind, r.took)
	}
}

// Failures are quick and answers slow, so the first results are all failures.
func TestAPartialFaultIsNoOutage(t *testing.T) {
	for _, share := range []float64{0.15, 1.0 / 3} {
		for _, latency := range []time.Duration{5 * ms, 2 * time.Second} {
			t.Run(fmt.Sprintf("%.2f, %s", share, latency), func(t *testing.T) {
				random := rand.New(rand.NewPCG(1, 2))
				s := &site{attempts: 4, answer: func(at time.Duration, _ *http.Request) (attempt.Kind, time.Duration) {
					if at >= lead && random.Float64() < share {
						return attempt.Unreachable, ms
					}
					return attempt.Answered, latency
				}}
				s.play(t, func() { s.steady(200, 10*time.Second, "/") })
				var delay time.Duration
				for _, r := range s.requests {
					delay += r.delay
				}
				if s.count(refused) > 0 || delay/2000 > 20*ms {
					t.Errorf("%d were refused, and the mean pause was %s", s.count(refused), delay/2000)
				}
			})
		}
	}
}
