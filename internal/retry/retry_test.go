package retry

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/caddybreaker/caddy-breaker/internal/attempt"
)

func TestWaitsAreFullJitter(t *testing.T) {
	const samples, bins = 20_000, 20
	const chiSquareLimit = 43.8 // 19 degrees of freedom, p = 0.001
	random := rand.New(rand.NewPCG(1, 2))
	backoff := Backoff{Base: 100 * time.Millisecond, Cap: time.Second}
	for _, c := range []struct {
		retry   int
		ceiling time.Duration
	}{{1, 100 * time.Millisecond}, {2, 200 * time.Millisecond}, {4, 800 * time.Millisecond}, {5, time.Second}, {99, time.Second}} {
		var counts [bins]float64
		for range samples {
			wait := backoff.before(c.retry, random.Int64N)
			if wait < 0 || wait >= c.ceiling {
				t.Fatalf("retry %d waits %v, want under %v", c.retry, wait, c.ceiling)
			}
			counts[wait*bins/c.ceiling]++
		}
		var chiSquare float64
		for _, count := range counts {
			chiSquare += (count - samples/bins) * (count - samples/bins) / (samples / bins)
		}
		if chiSquare > chiSquareLimit {
			t.Errorf("retry %d is not uniform: χ² %.1f, bins %v", c.retry, chiSquare, counts)
		}
	}
	if wait := (Backoff{Cap: time.Second}).before(3, random.Int64N); wait != 0 {
		t.Errorf("a base of 0s waits %v", wait)
	}
}

func TestBudgetHoldsRetriesToItsShareAndFloor(t *testing.T) {
	const seconds = 20
	for _, perSecond := range []int{20, 100, 5000} {
		var budget Budget
		retries := 0
		for i := range seconds * perSecond {
			now := time.Duration(i) * time.Second / time.Duration(perSecond)
			budget.countRequest(now)
			for range 3 {
				if budget.spend(now, 0.2) {
					retries++
				}
			}
		}
		if want := seconds * (perSecond/5 + floorPerSecond); retries > want+floorPerSecond || retries < want*8/10 {
			t.Errorf("%d requests a second: %d retries, want about %d", perSecond, retries, want)
		}
	}
}

func TestBudgetSavesNothingUp(t *testing.T) {
	var budget Budget
	for range 10_000 {
		budget.countRequest(0)
	}
	retries := 0
	for budget.spend(2*time.Second, 0.2) {
		retries++
	}
	if retries != floorPerSecond {
		t.Errorf("%d retries, want the floor", retries)
	}
}

func TestOnlyAFailureOfTheWholeUpstreamPausesOthers(t *testing.T) {
	settings := Settings{Attempts: 3, Backoff: Backoff{Base: 100 * time.Millisecond, Cap: time.Second}}
	for status, want := range map[int]time.Duration{429: 0, 500: 0, 503: 400 * time.Millisecond} {
		if got := settings.pauseAfter(&attempt.Outcome{Status: status}); got != want {
			t.Errorf("a pause of %s after a %d, want %s", got, status, want)
		}
	}
}
