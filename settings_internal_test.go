package caddybreaker

import (
	"encoding/json"
	"testing"
	"time"

	"github.com/caddybreaker/caddy-breaker/breaker"
)

// A minute is too long to wait for, so this runs the directive's rules on a clock of its own.
func TestAHungProbeKeepsItsSlotForTheTimeoutOrAMinute(t *testing.T) {
	for timeout, limit := range map[string]time.Duration{"off": time.Minute, "5s": 5 * time.Second, "10m": 10 * time.Minute} {
		t.Run(timeout, func(t *testing.T) {
			var h Handler
			if err := json.Unmarshal([]byte(`{"threshold":1,"cooldown":{"min":"0s"},"timeout":"`+timeout+`"}`), &h); err != nil {
				t.Fatal(err)
			}
			s, err := h.resolve()
			if err != nil {
				t.Fatal(err)
			}
			now := time.Now()
			b, err := breaker.New(append(s.circuit.Rules, breaker.WithClock(func() time.Time { return now }))...)
			if err != nil {
				t.Fatal(err)
			}
			b.RecordFailure("")
			for _, step := range []struct {
				after  time.Duration
				probes bool
			}{{0, true}, {limit, false}, {time.Second, true}, {0, false}} {
				now = now.Add(step.after)
				if permit, ok := b.Allow(""); ok != step.probes || permit.IsProbe() != step.probes {
					t.Fatalf("%s later: admitted is %t, want a probe: %t", step.after, ok, step.probes)
				}
			}
		})
	}
}
