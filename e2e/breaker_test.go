package e2e

import (
	"fmt"
	"io"
	"maps"
	"net/http"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/caddybreaker/caddy-breaker/internal/testkit"
)

// oneProxy is a site whose only proxy, to $api, is guarded with these options.
// An open circuit stays open unless they name another cooldown.
func oneProxy(options ...string) string {
	return `:$port {
		circuit_breaker web {
			cooldown 1h
			` + strings.Join(options, "\n") + `
		}
		reverse_proxy $api
	}`
}

// proxyPerCase is oneProxy for each case of a table, by its name and options, so that
// one Caddy does for all. A request picks its proxy with "X-Case: name".
func proxyPerCase(options map[string]string) string {
	var site strings.Builder
	for i, name := range slices.Sorted(maps.Keys(options)) {
		fmt.Fprintf(&site, "@%d header X-Case %q\nhandle @%[1]d {\ncircuit_breaker {\ncooldown 1h\n%[3]s\n}\nreverse_proxy $api\n}\n", i, name, options[name])
	}
	return ":$port {\n" + site.String() + "}"
}

// startAPI runs a config that has the one upstream $api.
func startAPI(t *testing.T, config string) (*testkit.Caddy, *testkit.Upstream) {
	t.Helper()
	api := testkit.NewUpstream(t, "api")
	return testkit.Start(t, config, api), api
}

// Targets that a testkit upstream answers with 503, and the query for a route's own circuit.
const (
	failing    = "/?status=503"
	ownCircuit = "key="
)

// wantCircuit checks the state and failure count of the one circuit that the query selects.
func wantCircuit(t *testing.T, c *testkit.Caddy, query, state string, failures int) {
	t.Helper()
	if got := c.Circuit(query); got.State != state || got.Failures != failures {
		t.Fatalf("got %+v, want %s with %d failures", got, state, failures)
	}
}

// holdRequest sends a GET and keeps it waiting in the upstream. Calling the
// result lets it finish.
func holdRequest(c *testkit.Caddy, up *testkit.Upstream, target string, headers ...string) func() testkit.Response {
	hold := up.HoldNext()
	answer := c.Go(target, headers...)
	hold.Wait()
	return func() testkit.Response {
		hold.Release()
		return answer()
	}
}

func TestThresholdOpensOnExactlyThatManyFailures(t *testing.T) {
	t.Parallel()
	for _, n := range []int{1, 3, 25} {
		t.Run(strconv.Itoa(n), func(t *testing.T) {
			t.Parallel()
			c, api := startAPI(t, oneProxy("threshold "+strconv.Itoa(n)))
			for i := range n {
				wantCircuit(t, c, ownCircuit, "closed", i)
				if resp := c.Get("/?status=500"); resp.Status != 500 || resp.Body != "api" {
					t.Fatalf("failure %d: got %s, want the upstream's own answer", i+1, resp)
				}
			}
			c.WantRefused("/another/page")
			wantCircuit(t, c, ownCircuit, "open", n)
			if api.Hits() != n {
				t.Errorf("the upstream got %d requests, want %d", api.Hits(), n)
			}
		})
	}
}

func TestOnlyASuccessClearsTheCount(t *testing.T) {
	t.Parallel()
	c, _ := startAPI(t, oneProxy("threshold 3", "cooldown 20ms"))
	for _, success := range []string{"/", "/?status=404", "/?status=302"} {
		c.Admitted(2, failing)
		time.Sleep(50 * time.Millisecond)
		wantCircuit(t, c, ownCircuit, "closed", 2)
		c.Admitted(1, success)
		wantCircuit(t, c, ownCircuit, "closed", 0)
	}

	c.Admitted(3, failing)
	c.WaitState(ownCircuit, "half_open")
	time.Sleep(200 * time.Millisecond)
	wantCircuit(t, c, ownCircuit, "half_open", 3)
}

func TestFailureStatus(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		option              string
		failures, successes []int
	}{
		"default": {"", []int{500, 502, 503, 504, 507, 599}, []int{200, 204, 301, 400, 401, 404, 408, 429, 499, 501, 505}},
		"codes":   {"failure_status 429 503", []int{429, 503}, []int{200, 404, 500, 502}},
		"classes": {"failure_status 4xx 5xx", []int{400, 429, 500, 501, 505}, []int{200, 302}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c, _ := startAPI(t, oneProxy("threshold 100", tc.option))
			for _, status := range slices.Concat(tc.failures, tc.successes) {
				// One failure first tells a success from no verdict.
				c.Admitted(1, "/")
				c.Admitted(1, failing)
				if resp := c.Get(fmt.Sprintf("/?status=%d", status)); resp.Status != status {
					t.Errorf("the upstream's %d reached the client as %s", status, resp)
				}
				want := 0
				if slices.Contains(tc.failures, status) {
					want = 2
				}
				if got := c.Circuit(ownCircuit).Failures; got != want {
					t.Errorf("a failure and then a %d leave %d failures, want %d", status, got, want)
				}
			}
		})
	}
}

func TestRefusedConnectionsFailWhateverTheFailureStatus(t *testing.T) {
	t.Parallel()
	c, api := startAPI(t, oneProxy("threshold 2", "failure_status 429"))
	api.Stop()
	c.Trip(2, "/")
	if got := c.Circuit(ownCircuit).LastFailure; got != "connection refused" {
		t.Errorf("the last failure is %q, want connection refused", got)
	}
}

func TestSlowAnswersFailButReachTheClient(t *testing.T) {
	t.Parallel()
	c, _ := startAPI(t, oneProxy("threshold 2", "slow 50ms"))
	c.WantBody("api", "/?delay=100ms")
	c.WantBody("api", "/?delay=100ms")
	c.WantRefused("/")
}

func TestSlowIgnoresTheBody(t *testing.T) {
	t.Parallel()
	c, api := startAPI(t, oneProxy("threshold 1", "slow 2s"))
	api.Handle(func(w http.ResponseWriter, _ *http.Request) {
		_ = http.NewResponseController(w).Flush()
		time.Sleep(2200 * time.Millisecond)
		_, _ = io.WriteString(w, "late")
	})
	c.WantBody("late", "/")
	wantCircuit(t, c, ownCircuit, "closed", 0)
}

func TestTripRules(t *testing.T) {
	t.Parallel()
	const halfOfTen = "failure_rate 50 1h 10"
	// In a script, x is a failure and a dot a success. Only the last one opens the circuit.
	cases := map[string]struct{ options, script string }{
		"rate waits for min_requests":     {halfOfTen, "xxxxxxxxxx"},
		"rate needs no run":               {halfOfTen, ".x.x.x.x.x"},
		"rate opens at its share":         {halfOfTen, "x.......xxxxxx"},
		"rate counts earlier successes":   {halfOfTen, "..........xxxxxxxxxx"},
		"rate needs 20 by default":        {"failure_rate 50 1h", strings.Repeat("x", 20)},
		"both, threshold first":           {halfOfTen + "\nthreshold 3", "xxx"},
		"both, rate first":                {halfOfTen + "\nthreshold 3", ".x.x.x.x.x"},
		"default, healthy":                {"", "...xxxxx"},
		"default, mixing":                 {"", strings.Repeat("xx.", 10) + strings.Repeat("x", 20)},
		"default, mixing with long runs":  {"", strings.Repeat("xx.", 10) + strings.Repeat("x", 19) + "." + strings.Repeat("x", 20)},
		"default, not yet healthy again":  {"", strings.Repeat("xx.", 10) + strings.Repeat(".", 98) + strings.Repeat("x", 20)},
		"default, healthy after 100 good": {"", strings.Repeat("xx.", 10) + strings.Repeat(".", 99) + "xxxxx"},
	}
	options := make(map[string]string)
	for name, tc := range cases {
		options[name] = tc.options
	}
	c, _ := startAPI(t, proxyPerCase(options))
	targets := map[rune]string{'x': failing, '.': "/"}
	for name, tc := range cases {
		for i, step := range tc.script {
			if c.Get(targets[step], "X-Case: "+name).Refused() {
				t.Fatalf("%s: the circuit opened after %q, want %q", name, tc.script[:i], tc.script)
			}
		}
		c.WantRefused("/", "X-Case: "+name)
	}
}

func TestFailureRateForgetsWhatLeftTheWindow(t *testing.T) {
	t.Parallel()
	c, _ := startAPI(t, oneProxy("failure_rate 50 200ms 4"))
	for range 3 {
		c.Admitted(3, failing)
		time.Sleep(500 * time.Millisecond)
	}
	c.WantBody("api", "/")
}

func TestBrokenPageIsRefusedAloneUntilItRecovers(t *testing.T) {
	t.Parallel()
	c, _ := startAPI(t, oneProxy("cooldown 2s"))
	c.Trip(5, "/broken?status=500")
	c.WantCircuits("state=open", "web|*|GET /broken")
	c.WantBody("api", "/fine")
	if resp := c.Do(c.Request(http.MethodPost, "/broken", "")); resp.Status != http.StatusOK {
		t.Errorf("another method: got %s, want 200", resp)
	}

	c.WaitState("key=GET+/broken", "half_open")
	c.WantBody("api", "/broken")
	c.WantCircuits("", "web|*|")
}

func TestBrokenPageUnderAKey(t *testing.T) {
	t.Parallel()
	c, _ := startAPI(t, oneProxy("key header X-Tenant"))
	c.Trip(5, "/broken?status=500", "X-Tenant: a")
	c.WantCircuits("state=open", "web|*|a GET /broken")
	c.WantBody("api", "/fine", "X-Tenant: a")
	c.WantBody("api", "/broken", "X-Tenant: b")
}

func TestOutageAfterABrokenPageOpensTheRoute(t *testing.T) {
	t.Parallel()
	c, api := startAPI(t, oneProxy())
	c.Trip(5, "/broken?status=500")
	api.Stop()
	for range 20 {
		c.Get("/")
	}
	c.WaitState(ownCircuit, "open")
}

func TestErrorsFromSeveralPagesOpenTheRoute(t *testing.T) {
	t.Parallel()
	c, _ := startAPI(t, oneProxy())
	for _, page := range []string{"/a", "/b", "/a", "/b", "/a"} {
		c.Admitted(1, page+"?status=500")
	}
	c.WantRefused("/c")
	c.WantCircuits("state=open", "web|*|")
}

func TestShadowOnlyObserves(t *testing.T) {
	t.Parallel()
	c, api := startAPI(t, oneProxy("threshold 2", "shadow")+`
		:$port2 {
			reverse_proxy $api
		}`)
	compare := func(target string) {
		t.Helper()
		got, want := c.Get(target), c.Get("http://127.0.0.1:$port2"+target)
		got.Header.Del("Date")
		want.Header.Del("Date")
		if !reflect.DeepEqual(got, want) {
			t.Errorf("got %s %v, want %s %v as without the directive", got, got.Header, want, want.Header)
		}
	}
	for _, target := range []string{"/", failing, failing, failing, "/"} {
		compare(target)
	}
	api.Stop()
	compare("/")

	if got := c.Circuit(ownCircuit); got.State != "open" || !got.Shadow || got.Refused != 3 {
		t.Errorf("got %+v, want an open shadow circuit that would have refused 3", got)
	}
}

func TestShadowTimesNothingOut(t *testing.T) {
	t.Parallel()
	c, _ := startAPI(t, oneProxy("threshold 1", "timeout 50ms", "shadow"))
	c.WantBody("api", "/?delay=300ms")
	c.WaitState(ownCircuit, "open")
}
