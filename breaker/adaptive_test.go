package breaker_test

import (
	"math/rand/v2"
	"strconv"
	"testing"
	"time"

	"github.com/caddybreaker/caddy-breaker/breaker"
)

func newAdaptiveRig(t *testing.T) *rig {
	t.Helper()
	return newRig(t, breaker.WithAdaptiveThreshold(), breaker.WithCooldownRange(time.Second, 30*time.Second))
}

func (r *rig) mix(code string) {
	r.t.Helper()
	r.fail(code, 1)
	r.succeed(code, 1)
}

func TestFiveFailuresOpenAHealthyCircuit(t *testing.T) {
	t.Run("one by one, again after recovery", func(t *testing.T) {
		r := newAdaptiveRig(t)
		r.succeed("a", 3)
		r.expectOpensAfter("a", 5)
		r.advance(time.Second)
		r.succeed("a", 1)
		r.expectOpensAfter("a", 5)
	})
	t.Run("beside an older call in flight", func(t *testing.T) {
		r := newAdaptiveRig(t)
		r.admit("a")
		r.expectOpensAfter("a", 5)
	})
	t.Run("around calls without a verdict", func(t *testing.T) {
		r := newAdaptiveRig(t)
		r.fail("a", 2)
		r.admit("a").Release()
		r.expectOpensAfter("a", 3)
	})
	t.Run("all at once, in any order", func(t *testing.T) {
		r := newAdaptiveRig(t)
		permits := r.admitMany("a", 5)
		for _, i := range []int{3, 0, 4, 1, 2} {
			permits[i].Failure()
		}
		r.expect("a", breaker.Open)
	})
	t.Run("in a hang, with hundreds in flight", func(t *testing.T) {
		r := newAdaptiveRig(t)
		for _, permit := range r.admitMany("a", 500)[:5] {
			r.expect("a", breaker.Closed)
			permit.Fail(breaker.Failure{TimedOut: true, Silent: true})
		}
		r.expect("a", breaker.Open)
	})
	t.Run("among the calls of many other codes", func(t *testing.T) {
		r := newAdaptiveRig(t)
		for range 5 {
			permit := r.admit("a")
			for other := range 5000 {
				r.succeed(strconv.Itoa(other), 1)
			}
			permit.Failure()
		}
		r.expect("a", breaker.Open)
	})
}

func TestFailuresThatOvertookOthersWaitForThem(t *testing.T) {
	r := newAdaptiveRig(t)
	permits := r.admitMany("a", 200)
	for i := 0; i < len(permits); i += 3 {
		permits[i].Failure()
	}
	r.expect("a", breaker.Closed)
	for _, permit := range permits {
		permit.Failure()
	}
	r.expect("a", breaker.Open)
}

func TestMixedCircuitNeedsTwentyUntilAHundredSuccesses(t *testing.T) {
	for successes, failures := range map[int]int{1: 20, 99: 20, 100: 5} {
		r := newAdaptiveRig(t)
		r.fail("a", 1)
		r.succeed("a", successes)
		r.expectOpensAfter("a", failures)
	}
}

func TestLateSuccessMixesButDoesNotClose(t *testing.T) {
	r := newAdaptiveRig(t)
	late := r.admit("a")
	r.fail("a", 5)
	late.Success()
	r.expect("a", breaker.Open)
	r.advance(time.Second)
	r.succeed("a", 1)
	r.expectOpensAfter("a", 20)
}

func TestOutageOfFastAndSlowFailuresOpens(t *testing.T) {
	r := newAdaptiveRig(t)
	r.mix("a")
	permits := r.admitMany("a", 1000)
	for i := 0; i < len(permits); i += 2 {
		permits[i].Failure()
	}
	r.expect("a", breaker.Closed)
	for _, permit := range permits[:21] {
		permit.Fail(breaker.Failure{TimedOut: true})
	}
	r.expect("a", breaker.Open)
}

func TestOneSuspectIsNotAnOutage(t *testing.T) {
	r := newAdaptiveRig(t)
	for i, want := range []int{0, 0, 0, 0, 5} {
		if got := r.admit("a").Fail(breaker.Failure{Suspect: "x"}); got != want {
			t.Fatalf("failure %d blamed the suspect for %d, want %d", i+1, got, want)
		}
	}
	if status := r.Status("a"); !status.Healthy() {
		t.Fatalf("after blaming the suspect: %+v", status)
	}
	for _, suspect := range []string{"x", "y", "x", "x", "x"} {
		r.admit("a").Fail(breaker.Failure{Suspect: suspect})
	}
	r.expect("a", breaker.Open)
}

// Clients call in a loop. A third of the calls fail at once; the rest succeed
// after 50 ms. Then the other replicas die too.
func TestOneDeadReplicaOfThree(t *testing.T) {
	for _, clients := range []int{1, 5, 20, 200, 1000} {
		const runs = 200
		tripped := 0
		for seed := range uint64(runs) {
			random := rand.New(rand.NewPCG(seed, 0))
			r := newAdaptiveRig(t)
			for range max(2, 300/clients) {
				waiting := r.admitMany("a", clients)
				var slow []*breaker.Permit
				for ; len(waiting) > 0 && r.State("a") == breaker.Closed; waiting = waiting[1:] {
					if random.IntN(3) > 0 {
						slow = append(slow, waiting[0])
						continue
					}
					waiting[0].Failure()
					if again, ok := r.Allow("a"); ok {
						waiting = append(waiting, &again)
					}
				}
				if r.State("a") != breaker.Closed {
					tripped++
					break
				}
				r.advance(50 * time.Millisecond)
				for _, permit := range slow {
					permit.Success()
				}
			}
			for range 20 {
				permit, _ := r.Allow("a")
				permit.Failure()
			}
			r.expect("a", breaker.Open)
		}
		// The four calls after the first failure all fail once in 81 starts.
		if tripped > runs/25 {
			t.Errorf("%d clients: %d of %d starts tripped", clients, tripped, runs)
		}
	}
}
