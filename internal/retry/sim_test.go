package retry_test

import (
	"context"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddybreaker/caddy-breaker/breaker"
	"github.com/caddybreaker/caddy-breaker/internal/attempt"
	"github.com/caddybreaker/caddy-breaker/internal/circuit"
	"github.com/caddybreaker/caddy-breaker/internal/holds"
	"github.com/caddybreaker/caddy-breaker/internal/keys"
	"github.com/caddybreaker/caddy-breaker/internal/retry"
)

const ms = time.Millisecond

// A site is the real layers, with default settings, around a scripted upstream in virtual time.
type site struct {
	attempts int
	key      string
	total    time.Duration // total_timeout
	rule     breaker.Option
	// answer says how a call ends, and how long it takes.
	answer func(at time.Duration, r *http.Request) (attempt.Kind, time.Duration)

	layers attempt.Handler
	start  time.Time
	flying sync.WaitGroup

	mu       sync.Mutex
	bad      int // calls that failed
	requests []*result
}

type result struct {
	path        string
	at          time.Duration
	calls       int
	delay, took time.Duration // until its first call, and its end
	outcome     *attempt.Outcome
}

func (r *result) good() bool { return r.outcome.Kind == attempt.Answered }

type resultKey struct{}

// play sends the traffic, and returns when every request has ended.
func (s *site) play(t *testing.T, traffic func()) {
	t.Helper()
	book, err := holds.Load(filepath.Join(t.TempDir(), "holds"))
	if err != nil {
		t.Fatal(err)
	}
	key, err := keys.Parse(s.key)
	if err != nil {
		t.Fatal(err)
	}
	if s.rule == nil {
		s.rule = breaker.WithAdaptiveThreshold()
	}
	synctest.Test(t, func(t *testing.T) {
		route, err := circuit.NewRoute(
			circuit.Settings{
				Key: key, MaxKeys: 100, Judge: new(attempt.Judge),
				Rules: []breaker.Option{s.rule, breaker.WithCooldownRange(time.Second, 30*time.Second)},
			},
			circuit.Place{Holds: book.View("site", "*"), Listen: func(circuit.Table) []breaker.Option { return nil }}, nil)
		if err != nil {
			t.Fatal(err)
		}
		settings, budget := &retry.Settings{
			Attempts: s.attempts, Backoff: retry.Backoff{Base: 100 * ms, Cap: 5 * time.Second}, Share: 0.2, KeyOf: route.KeyOf,
		}, new(retry.Budget)
		s.layers = route.Lookout(retry.Pause(settings, budget, route.Layer(retry.Layer(settings, budget, s))))
		s.start = time.Now()
		traffic()
		s.flying.Wait()
	})
}

// Serve plays the upstream.
func (s *site) Serve(x *attempt.Exchange) *attempt.Outcome {
	r, at := x.R.Context().Value(resultKey{}).(*result), time.Since(s.start)
	if r.calls++; r.calls == 1 {
		r.delay = at - r.at
	}
	s.mu.Lock()
	kind, wait := s.answer(at, x.R)
	if kind != attempt.Answered {
		s.bad++
	}
	s.mu.Unlock()
	time.Sleep(wait)
	return &attempt.Outcome{Kind: kind, Waited: wait}
}

func (s *site) send(ctx context.Context, method, path string) *result {
	r := &result{path: path, at: time.Since(s.start)}
	s.requests = append(s.requests, r)
	s.flying.Go(func() {
		request := httptest.NewRequestWithContext(context.WithValue(ctx, resultKey{}, r), method, path, nil)
		x := new(attempt.Proxy).NewExchange(httptest.NewRecorder(), request, nil, s.total)
		defer x.Close()
		r.outcome = s.layers.Serve(x)
		r.took = time.Since(s.start) - r.at
	})
	return r
}

// steady sends GETs at a rate a second, to the paths in turn.
func (s *site) steady(rate int, length time.Duration, paths ...string) {
	for i := range int(time.Duration(rate) * length / time.Second) {
		s.send(context.Background(), http.MethodGet, paths[i%len(paths)])
		time.Sleep(time.Second / time.Duration(rate))
	}
}

func (s *site) count(match func(*result) bool) (n int) {
	for _, r := range s.requests {
		if match(r) {
			n++
		}
	}
	return n
}
