package e2e

import (
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddybreaker/caddy-breaker/internal/testkit"
)

// brokenConfigs returns variants of a Caddyfile that fail to load, by the stage at which they do.
func brokenConfigs(t *testing.T, config string) map[string]string {
	t.Helper()
	// A listener without SO_REUSEPORT keeps Caddy off its port.
	_, taken, _ := strings.Cut(testkit.NewUpstream(t, "squatter").Addr, ":")
	return map[string]string{
		"adapt":            config + "\n:$port9 {\nno_such_directive\n}",
		"provision":        config + "\n:$port9 {\n@bad path_regexp (\nrespond @bad 200\n}",
		"provision, proxy": config + "\n:$port9 {\ncircuit_breaker\nreverse_proxy 127.0.0.1:$port8 {\nheader_up X ( y\n}\n}",
		"start":            config + "\n:" + taken + " {\nrespond 200\n}",
	}
}

func TestStateSurvivesAReload(t *testing.T) {
	t.Parallel()
	config := oneProxy("threshold 3", "key header X-Tenant")
	c, _ := startAPI(t, config)
	c.Trip(3, failing, "X-Tenant: open")
	c.Admitted(2, failing, "X-Tenant: counting")
	before := c.Circuit("key=open")

	for range 3 {
		c.MustReload(config)
	}
	c.WantRefused("/", "X-Tenant: open")
	if after := c.Circuit("key=open"); after.NextProbeAt.Sub(before.NextProbeAt).Abs() > time.Second {
		t.Errorf("the next probe moved from %v to %v", before.NextProbeAt, after.NextProbeAt)
	}
	c.Trip(1, failing, "X-Tenant: counting")
	if got := c.Logged("circuit_opened"); len(got) != 2 {
		t.Errorf("got %v, want one line for each of the two trips", got)
	}
}

func TestStateSurvivesEditsElsewhere(t *testing.T) {
	t.Parallel()
	const guarded = "import trip\n@api {\npath /api/*\nmethod GET\nheader X-Version 2\n}\n"
	c := startSite(t, guarded+"reverse_proxy @api $a")
	c.Trip(1, "/api/?status=503", "X-Version: 2")
	id := testkit.CircuitID(c.Circuit("state=open"))

	for _, sites := range []string{
		siteOf(guarded + "reverse_proxy /api/longer/* $b\nreverse_proxy @api $a\nreverse_proxy $c"),
		siteOf(guarded + "header X-New yes\nencode gzip\nhandle @api {\nreverse_proxy $a\n}"),
		siteOf(guarded + "reverse_proxy @api $a $b {\nlb_policy first\n}"),
		"http://new.test:$port {\nimport trip\nreverse_proxy $b\n}\n" + siteOf(guarded+"reverse_proxy @api $a"),
		":$port2 {\nrespond new\n}\n" + siteOf(guarded+"reverse_proxy @api $a"),
	} {
		c.MustReload(tripSnippet + sites)
		c.WantCircuits("state=open", id)
		c.WantRefused("/api/", "X-Version: 2")
	}
}

func TestLearnedCodesSurviveAReload(t *testing.T) {
	t.Parallel()
	config := oneProxy("threshold 1", "key upstream_header X-Code")
	c, _ := startAPI(t, config)
	c.WantBody("api", coded("/refund", 200, "db"))
	c.MustReload(config)
	c.Trip(1, coded("/pay", 503, "db"))
	c.WantRefused("/refund")
}

func TestReloadTakesUpNewSettings(t *testing.T) {
	t.Parallel()
	c, _ := startAPI(t, oneProxy("threshold 10"))
	c.Admitted(2, failing)

	c.MustReload(oneProxy("threshold 4", "failure_status 429", "cooldown 10m"))
	wantWait(t, c.Trip(2, "/?status=429"), 10*time.Minute)

	c.MustReload(oneProxy("threshold 4", "shadow"))
	c.WantBody("api", "/")
	c.MustReload(oneProxy("threshold 4"))
	c.WantRefused("/")

	c.MustReload(oneProxy("threshold 4", "cooldown 0s"))
	c.WantBody("api", "/")
	wantCircuit(t, c, ownCircuit, "closed", 0)
}

func TestReloadChangesTheTripRule(t *testing.T) {
	t.Parallel()
	c, _ := startAPI(t, oneProxy("threshold 10", "key header X-Tenant"))
	c.Admitted(1, failing, "X-Tenant: a")
	c.MustReload(oneProxy("failure_rate 50 1h 4", "key header X-Tenant"))
	for range 4 {
		c.Get("/", "X-Tenant: a")
		c.Get(failing, "X-Tenant: a")
	}
	c.WantRefused("/", "X-Tenant: a")
}

func TestReloadDropsState(t *testing.T) {
	t.Parallel()
	config := oneProxy("threshold 1", "key header X-Tenant")
	for name, tc := range map[string]struct {
		edited string
		left   []string
	}{
		"key changes":     {oneProxy("threshold 1", "key header X-Team"), []string{"web|*|"}},
		"breaker renamed": {strings.Replace(config, "web", "shop", 1), []string{"shop|*|"}},
		"route changes":   {strings.Replace(config, "$api", "/api/* $api", 1), []string{"web|/api/*|"}},
		"proxy goes":      {strings.Replace(config, "reverse_proxy $api", "respond 200", 1), nil},
		"directive goes":  {siteOf("reverse_proxy $api"), nil},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c, _ := startAPI(t, config)
			c.Trip(1, failing, "X-Tenant: a")
			c.Trip(1, failing)

			c.MustReload(tc.edited)
			c.WantCircuits("", tc.left...)
			c.WantCircuits("state=open")
			c.MustReload(config)
			c.WantBody("api", "/", "X-Tenant: a")
			c.WantBody("api", "/")
		})
	}
}

func TestFailedReloadChangesNothing(t *testing.T) {
	t.Parallel()
	config := oneProxy("threshold 3", "key header X-Tenant")
	for name, attempt := range map[string]string{
		"new settings": oneProxy("threshold 1", "key header X-Tenant", "cooldown 0s", "max_keys 1", "shadow"),
		"new key":      oneProxy("key endpoint"),
		"no directive": siteOf("reverse_proxy $api"),
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c, _ := startAPI(t, config)
			for stage, broken := range brokenConfigs(t, attempt) {
				c.Trip(3, failing, "X-Tenant: open")
				c.Admitted(1, failing, "X-Tenant: counting")
				if c.Reload(broken) == nil {
					t.Fatalf("the config that should fail at %s loaded", stage)
				}
				c.WantCircuits("", "web|*|", "web|*|open", "web|*|counting")
				wantWait(t, c.WantRefused("/", "X-Tenant: open"), time.Hour)
				c.Trip(2, failing, "X-Tenant: counting")

				c.MustReload(config)
				if got := c.Reset(`{"breaker":"web"}`); got != 2 {
					t.Fatalf("after failing at %s and then loading, %d circuits are left, want 2", stage, got)
				}
			}
		})
	}
}

func TestRequestsInFlightAcrossAReloadCount(t *testing.T) {
	t.Parallel()
	config := oneProxy("threshold 1", "cooldown 0s")
	c, api := startAPI(t, config)

	finish := holdRequest(c, api, failing)
	c.MustReload(config)
	finish()
	wantCircuit(t, c, ownCircuit, "half_open", 1)

	finishProbe := holdRequest(c, api, "/")
	c.MustReload(config)
	c.WantRefused("/")
	if resp := finishProbe(); resp.Status != http.StatusOK {
		t.Errorf("the probe got %s, want 200", resp)
	}
	wantCircuit(t, c, ownCircuit, "closed", 0)
	if got := loggedTransitions(c); len(got) != 3 {
		t.Errorf("got %q, want the circuit opened, half-opened and closed", got)
	}
}

func TestRequestInFlightOutlivesItsRoute(t *testing.T) {
	t.Parallel()
	c, api := startAPI(t, oneProxy("threshold 1"))
	finish := holdRequest(c, api, failing)
	c.MustReload(siteOf("reverse_proxy $api"))
	if resp := finish(); resp.Body != "api" {
		t.Errorf("got %s, want the upstream's answer", resp)
	}
	c.WantCircuits("")
}

func TestReloadsUnderLoadLoseNoStateAndNoRequest(t *testing.T) {
	t.Parallel()
	config := tripSnippet + siteOf(`
		import trip web {
			threshold 1000000
		}
		handle /down {
			import trip web
			reverse_proxy $api
		}
		reverse_proxy /counting $api
		reverse_proxy $api`)
	c, api := startAPI(t, config)
	c.Trip(1, "/down?status=503")

	var served, failed, refused atomic.Int64
	stop := keepSending(t, c, map[string]func(testkit.Response) bool{
		"/":                    func(r testkit.Response) bool { served.Add(1); return r.Status == http.StatusOK },
		"/counting?status=500": func(r testkit.Response) bool { failed.Add(1); return r.Body == "api" },
		"/down":                func(r testkit.Response) bool { refused.Add(1); return r.Refused() },
	})
	for stage, broken := range brokenConfigs(t, config) {
		if c.Reload(broken) == nil {
			t.Errorf("the config that should fail at %s loaded", stage)
		}
		for range 2 {
			before := served.Load()
			c.MustReload(config)
			testkit.Eventually(t, "more traffic", func() bool { return served.Load() > before+10 })
		}
	}
	stop()

	if got, want := api.Hits(), int(1+served.Load()+failed.Load()); got != want {
		t.Errorf("the upstream got %d requests and clients %d of its answers", got, want)
	}
	wantCircuit(t, c, "route=/counting", "closed", int(failed.Load()))
	if got := c.Circuit("route=/down"); got.State != "open" || got.Refused != 1+uint64(refused.Load()) {
		t.Errorf("got %+v, want it open with %d refusals", got, 1+refused.Load())
	}
}

// keepSending requests each target in a loop, twice at a time, until stop is
// called, and fails the test on an answer that the target's check rejects.
func keepSending(t *testing.T, c *testkit.Caddy, checks map[string]func(testkit.Response) bool) (stop func()) {
	t.Helper()
	var stopped atomic.Bool
	var clients sync.WaitGroup
	for target, check := range checks {
		for range 2 {
			req := c.Request(http.MethodGet, target, "")
			clients.Go(func() {
				for ; !stopped.Load(); time.Sleep(time.Millisecond) {
					// Caddy itself drops unread connections as it swaps listeners. A request
					// lost any later shows as a difference from the upstream's count.
					if resp, err := c.Try(req); err == nil && !check(resp) {
						t.Errorf("%s: got %s", target, resp)
						return
					}
				}
			})
		}
	}
	stop = func() {
		stopped.Store(true)
		clients.Wait()
	}
	t.Cleanup(stop)
	return stop
}
