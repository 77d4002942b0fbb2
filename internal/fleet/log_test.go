package fleet

import (
	"encoding/json"
	"reflect"
	"testing"
	"time"

	"github.com/caddybreaker/caddy-breaker/breaker"
	"github.com/caddybreaker/caddy-breaker/internal/api"
	"github.com/caddybreaker/caddy-breaker/internal/fleet/link"
)

// An entry is ignored, or is a record that survives being written again, opens no circuit
// but its own, for no longer than this instance's cooldown, and gives way to a later reset.
func FuzzLogEntry(f *testing.F) {
	for _, seed := range []string{
		`{"kind":"open","at":1800000000000000,"by":"b","breaker":"shop","key":"k","began":1,"probe":1800000009000000,"failures":3}`,
		`{"kind":"open","at":9223372036854775807,"breaker":"shop","key":"k"}`,
		`{"kind":"open","at":1,"breaker":"shop","probe":-9223372036854775808,"holder":"me","until":9000000000000000}`,
		`{"kind":"closed","at":1,"breaker":"shop","disputed":true}`,
		`{"kind":"reset","at":1900000000000000,"resets":{"key":""}}`, `{"kind":"reset","at":1}`, `{"kind":"future"}`,
	} {
		f.Add("7 1800000000000 0a " + seed)
	}
	f.Fuzz(func(t *testing.T, entry string) {
		r, ok := parseEntry(entry)
		if !ok {
			return
		}
		body, _ := json.Marshal(r)
		again, ok := parseEntry("0 0 " + r.id() + " " + string(body))
		if again.seq = r.seq; !ok || !reflect.DeepEqual(again, r) {
			t.Fatalf("%+v was written as %s", r, body)
		}

		const cooldown = time.Minute
		now, name := func() time.Time { return time.Unix(1_800_000_001, 0) }, Name{Breaker: "shop"}
		c := New(&link.Link{Instance: "me"}, now)
		c.clock.learn(stamp(now().UnixMicro()), now(), now())
		circuits, _ := breaker.New(append(c.Options(name, func(breaker.Transition) {}), breaker.WithCooldown(cooldown), breaker.WithClock(now))...)
		c.setHost(Host{Tables: []Table{{name, circuits, func(string, time.Duration) bool { return false }}}, Reset: func(api.Selector, string) {}})
		c.apply(news{records: []record{r}})
		for status := range circuits.Unhealthy() {
			permit, _ := circuits.Allow(status.Code)
			if r.Kind != kindOpen || r.Name != name || status.Code != r.Key || permit.RetryAfter() > cooldown {
				t.Fatalf("%s opened %q for %v", body, status.Code, permit.RetryAfter())
			}
		}

		c.Reset(api.Selector{})
		circuits.ResetAll()
		c.readNotes()
		c.apply(news{records: []record{r}, whole: true})
		if state := circuits.State(r.Key); state != breaker.Closed {
			t.Fatalf("after a reset, %s leaves its circuit %v", body, state)
		}
	})
}
