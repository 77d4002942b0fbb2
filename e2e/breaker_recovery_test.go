package e2e

import (
	"net/http"
	"net/url"
	"strconv"
	"testing"
	"time"

	"github.com/caddybreaker/caddy-breaker/internal/testkit"
)

func TestHalfOpenAdmitsOneProbe(t *testing.T) {
	t.Parallel()
	c, api := startAPI(t, oneProxy("threshold 1", "cooldown 0s"))
	c.Admitted(1, failing)

	const clients = 30
	hold := api.HoldNext()
	var answers []func() testkit.Response
	for range clients {
		answers = append(answers, c.Go("/"))
	}
	hold.Wait()
	testkit.Eventually(t, "all but the probe to be refused", func() bool {
		return c.Circuit(ownCircuit).Refused == clients-1
	})
	wantCircuit(t, c, ownCircuit, "half_open", 1)
	if got := c.WantRefused("/").Header.Get("Retry-After"); got != "1" {
		t.Errorf("Retry-After during a probe is %q, want 1", got)
	}

	hold.Release()
	statuses := map[int]int{}
	for _, answer := range answers {
		statuses[answer().Status]++
	}
	if statuses[200] != 1 || statuses[503] != clients-1 || api.Hits() != 2 {
		t.Errorf("got statuses %v and %d upstream requests, want one probe", statuses, api.Hits())
	}
	wantCircuit(t, c, ownCircuit, "closed", 0)
}

func TestRecoveryFromAStoppedUpstream(t *testing.T) {
	t.Parallel()
	c, api := startAPI(t, oneProxy("threshold 2", "cooldown 2s"))
	api.Stop()
	c.Trip(2, "/")
	c.WaitState(ownCircuit, "half_open")

	probed := time.Now()
	c.Trip(1, "/")
	api.Start()
	c.WaitState(ownCircuit, "half_open")
	if waited := time.Since(probed); waited < 2*time.Second {
		t.Errorf("the next probe was due %v after the failed one, want a whole cooldown", waited)
	}

	c.WantBody("api", "/")
	c.Trip(2, failing)
}

func TestFirstWait(t *testing.T) {
	t.Parallel()
	inAnHour := time.Now().Add(time.Hour).UTC().Format(http.TimeFormat)
	cases := map[string]struct {
		cooldown, retryAfter string
		want                 time.Duration
	}{
		"fixed":                     {"10m", "", 10 * time.Minute},
		"a range starts at its min": {"10m 2h", "", 10 * time.Minute},
		"Retry-After lengthens":     {"10m 2h", "1800", 30 * time.Minute},
		"Retry-After as a date":     {"10m 2h", inAnHour, time.Hour},
		"Retry-After up to max":     {"10m 2h", "86400", 2 * time.Hour},
		"Retry-After overflowing":   {"10m 2h", "9999999999999", 2 * time.Hour},
		"Retry-After with fixed":    {"10m", "1800", 10 * time.Minute},
		"Retry-After below min":     {"10m 2h", "1", 10 * time.Minute},
		"Retry-After negative":      {"10m 2h", "-1800", 10 * time.Minute},
		"Retry-After malformed":     {"10m 2h", "soon", 10 * time.Minute},
	}
	options := make(map[string]string)
	for name, tc := range cases {
		options[name] = "threshold 1\ncooldown " + tc.cooldown
	}
	c, _ := startAPI(t, proxyPerCase(options))
	for name, tc := range cases {
		refusal := c.Trip(1, failing+"&header=Retry-After:"+url.QueryEscape(tc.retryAfter), "X-Case: "+name)
		t.Run(name, func(t *testing.T) { wantWait(t, refusal, tc.want) })
	}
}

// wantWait checks a refusal's Retry-After against a wait of many minutes that began during the test.
func wantWait(t *testing.T, refusal testkit.Response, want time.Duration) {
	t.Helper()
	header := refusal.Header.Get("Retry-After")
	seconds, err := strconv.Atoi(header)
	if got := time.Duration(seconds) * time.Second; err != nil || got > want || got < want*2/3 {
		t.Errorf("Retry-After is %q, want just under %v", header, want)
	}
}

func TestOnlyTheOpeningFailureLengthensTheWait(t *testing.T) {
	t.Parallel()
	c, _ := startAPI(t, oneProxy("threshold 2", "cooldown 10m 2h"))
	c.Admitted(1, failing+"&header=Retry-After:3600")
	wantWait(t, c.Trip(1, failing), 10*time.Minute)
}

func TestWaitGrowsWithTheOutage(t *testing.T) {
	t.Parallel()
	c, _ := startAPI(t, oneProxy("threshold 1", "cooldown 1ms 1h"))
	c.Admitted(1, failing)
	time.Sleep(2 * time.Second)

	probed := time.Now()
	c.Admitted(1, failing)
	c.WaitState(ownCircuit, "half_open")
	if waited := time.Since(probed); waited < 200*time.Millisecond {
		t.Errorf("two seconds into an outage the wait was %v, want a tenth of that", waited)
	}
}

func TestLateSuccessDoesNotClose(t *testing.T) {
	t.Parallel()
	for state, cooldown := range map[string]string{"open": "1h", "half_open": "0s"} {
		t.Run(state, func(t *testing.T) {
			t.Parallel()
			c, api := startAPI(t, oneProxy("threshold 1", "cooldown "+cooldown))
			finish := holdRequest(c, api, "/")
			c.Admitted(1, failing)
			if resp := finish(); resp.Status != http.StatusOK {
				t.Errorf("the request in flight got %s, want its answer", resp)
			}
			wantCircuit(t, c, ownCircuit, state, 1)
		})
	}
}

func TestLateFailureDoesNotOpen(t *testing.T) {
	t.Parallel()
	for name, meanwhile := range map[string]func(*testkit.Caddy){
		"recovery":                   func(c *testkit.Caddy) { c.Admitted(1, failing, "X-Id: a"); c.WantBody("api", "/", "X-Id: a") },
		"reset":                      func(c *testkit.Caddy) { c.Admitted(1, failing, "X-Id: a"); c.Reset(`{"breaker":"web"}`) },
		"reset of a healthy circuit": func(c *testkit.Caddy) { c.Reset(`{"all":true}`) },
	} {
		for _, key := range []string{"route", "header X-Id"} {
			t.Run(name+", key "+key, func(t *testing.T) {
				t.Parallel()
				c, api := startAPI(t, oneProxy("threshold 1", "cooldown 0s", "key "+key))
				finish := holdRequest(c, api, failing, "X-Id: a")
				meanwhile(c)
				finish()
				c.WantCircuits("state=half_open")
			})
		}
	}
}
