package e2e

import (
	"net/http"
	"testing"
	"time"

	"github.com/caddybreaker/caddy-breaker/internal/testkit"
)

func busyFor(retryAfter string) http.HandlerFunc {
	return replyWith(http.StatusServiceUnavailable, "busy", "Retry-After", retryAfter)
}

func TestRetryWaitsForRetryAfter(t *testing.T) {
	t.Parallel()
	for name, value := range map[string]func() string{
		"seconds": func() string { return "1" },
		"date":    func() string { return time.Now().Add(2500 * time.Millisecond).UTC().Format(http.TimeFormat) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l := startLane(t, laneSpec{breaker: "retry"})
			seen := l.script(func(w http.ResponseWriter, r *http.Request) { busyFor(value())(w, r) }, replyGood)
			l.wantAttempts(2, http.StatusOK, http.MethodPut, "/")
			if gap := seen()[1].at.Sub(seen()[0].at); gap < time.Second {
				t.Errorf("retried after %s, want at least 1s", gap)
			}
		})
	}
}

func TestRetryIgnoresAMeaninglessRetryAfter(t *testing.T) {
	t.Parallel()
	l := startLane(t, laneSpec{breaker: neverTrip + quickRetry("")})
	for _, value := range []string{"0", "-5", "soon", "Mon, 02 Jan 2006 15:04:05 GMT"} {
		l.script(busyFor(value), replyGood)
		l.wantAttempts(2, http.StatusOK, http.MethodPut, "/")
	}
}

func TestRetryPassesOnARetryAfterThatIsTooLong(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct{ breaker, retryAfter string }{
		"for the cap":      {"retry", "6"},
		"for a Duration":   {"retry", "9999999999999"},
		"for the deadline": {"total_timeout 10s; retry {; backoff 1ms 1h; }", "20"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l := startLane(t, laneSpec{breaker: test.breaker})
			l.script(busyFor(test.retryAfter), replyGood)
			if resp := l.get("/"); resp.Body != "busy" || resp.Header.Get("Retry-After") != test.retryAfter {
				t.Errorf("got %s with %v, want the upstream's first answer", resp, resp.Header)
			}
		})
	}
}

func TestRetryBacksOff(t *testing.T) {
	t.Parallel()
	l := startLane(t, laneSpec{breaker: "retry 21 {; backoff 40ms 40ms; budget off; }"})
	seen := l.script(replyBusy)
	l.wantAttempts(21, http.StatusServiceUnavailable, http.MethodPut, "/")
	// Twenty waits average 400ms, give or take 50; without the cap they would never end.
	if took := seen()[20].at.Sub(seen()[0].at); took < 100*time.Millisecond {
		t.Errorf("twenty retries took %s, want waits between them", took)
	}
}

func TestRetryStopsWhenTheClientLeaves(t *testing.T) {
	t.Parallel()
	eachWire(t, laneSpec{breaker: "retry {; backoff 1ms 1h; }"}, func(_ *testing.T, l *lane) {
		l.script(busyFor("600"))
		l.wantHits(1, func() {
			f := l.arrive(l.request(http.MethodGet, "/", nil))
			time.Sleep(100 * time.Millisecond) // for the wait to begin
			f.leave()
		})
	})
}

func TestRetryStopsWhenTheCircuitOpens(t *testing.T) {
	t.Parallel()
	for name, during := range map[string]func(*lane) (f *flight, resume func()){
		"during an attempt": func(l *lane) (*flight, func()) {
			l.script(replyBusy)
			f, hold := l.hold("/")
			return f, hold.Release
		},
		"during a wait": func(l *lane) (*flight, func()) {
			l.script(busyFor("4"))
			return l.arrive(l.request(http.MethodGet, "/", nil)), func() {}
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l := startLane(t, laneSpec{breaker: tripAtOnce + "; retry"})
			f, resume := during(l)
			l.call(http.MethodPost, "/", "")
			l.wantCircuit("/", "open", 1)
			resume()
			if resp := f.answer(); resp.Body != "busy" || l.up.Hits() != 2 {
				t.Errorf("got %s after %d upstream requests, want the last real answer after 2", resp, l.up.Hits())
			}
		})
	}
}

func TestRetryBudgetBoundsTheLoadInAnOutage(t *testing.T) {
	t.Parallel()
	const total = 400
	for option, percent := range map[string]int{"": 20, "budget 50%": 50} {
		t.Run(option, func(t *testing.T) {
			t.Parallel()
			start := time.Now()
			l := startLane(t, laneSpec{breaker: neverTrip + "; retry {; backoff 1ms 2ms; " + option + "; }"})
			l.load("/?status=503", 10, total)
			share := total * percent / 100
			floor := int(10 * (time.Since(start).Seconds() + 1))
			if retries := l.up.Hits() - total; retries > share+floor || retries < share/2 {
				t.Errorf("%d requests led to %d retries, want about %d and at most %d more", total, retries, share, floor)
			}
		})
	}
	t.Run("off", func(t *testing.T) {
		t.Parallel()
		l := startLane(t, laneSpec{breaker: neverTrip + quickRetry("")})
		l.wantHits(300, func() { l.load("/?status=503", 10, 100) })
	})
}

// A pause lasts a second at most, so a round that a busy machine delays is played again.
func TestRetryPausesNewReadsButNoWrites(t *testing.T) {
	t.Parallel()
	l := startLane(t, laneSpec{breaker: "key header X-Round; threshold 1000; retry 2 {; backoff 5s 5s; }"})
	l.up.Handle(busyFor("5"))
	testkit.Eventually(t, "a write that overtakes paused reads", func() bool {
		round, before := "X-Round: "+l.nextSerial(), l.up.Hits()
		read := func(n int) {
			for range n {
				l.begin("/", round)
			}
		}
		read(5)
		testkit.Eventually(t, "five failures", func() bool { return l.up.Hits() >= before+5 })
		time.Sleep(50 * time.Millisecond)
		read(30)
		time.Sleep(200 * time.Millisecond)
		l.send(l.request(http.MethodPost, "/", nil, round)).answer()
		return l.up.Hits() < before+5+30
	})
}
