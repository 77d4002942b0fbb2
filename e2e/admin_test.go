package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/caddybreaker/caddy-breaker/internal/api"
	"github.com/caddybreaker/caddy-breaker/internal/testkit"
)

// startOutage runs two breakers over three routes, with every circuit of outageCircuits open.
func startOutage(t *testing.T) *testkit.Caddy {
	t.Helper()
	c := startSite(t, `
		import trip /shop/* shop {
			key header X-Tenant
		}
		import trip /pay/* shop {
			key header X-Tenant
		}
		import trip /blog/* blog {
			key header X-Tenant
		}
		reverse_proxy $a`)
	tripOutage(c)
	return c
}

var outageCircuits = []string{"shop|/shop/*|", "shop|/shop/*|a", "shop|/shop/*|b", "shop|/pay/*|a", "blog|/blog/*|a"}

func tripOutage(c *testkit.Caddy) {
	for _, id := range outageCircuits {
		parts := strings.Split(id, "|")
		c.Get(parts[1]+"?status=503", "X-Tenant: "+parts[2])
	}
	c.WantCircuits("state=open", outageCircuits...)
}

func TestSelectors(t *testing.T) {
	t.Parallel()
	c := startOutage(t)
	for query, want := range map[string][]string{
		"breaker=blog":                    {"blog|/blog/*|a"},
		"breaker=shop":                    {"shop|/shop/*|", "shop|/shop/*|a", "shop|/shop/*|b", "shop|/pay/*|a"},
		"route=/shop/*":                   {"shop|/shop/*|", "shop|/shop/*|a", "shop|/shop/*|b"},
		"key=a":                           {"shop|/shop/*|a", "shop|/pay/*|a", "blog|/blog/*|a"},
		"key=":                            {"shop|/shop/*|"},
		"key=nobody":                      nil,
		"breaker=shop&key=a":              {"shop|/shop/*|a", "shop|/pay/*|a"},
		"breaker=shop&route=/pay/*&key=a": {"shop|/pay/*|a"},
	} {
		tripOutage(c)
		c.WantCircuits("state=open&"+query, want...)

		selector := `{"` + strings.NewReplacer("=", `":"`, "&", `","`).Replace(query) + `"}`
		if got := c.Reset(selector); got != len(want) {
			t.Errorf("%s reset %d circuits, want %d", selector, got, len(want))
		}
		c.WantCircuits("state=open", slices.DeleteFunc(slices.Clone(outageCircuits), func(id string) bool {
			return slices.Contains(want, id)
		})...)
	}
}

func TestResetAll(t *testing.T) {
	t.Parallel()
	c := startOutage(t)
	for _, want := range []int{len(outageCircuits), 0} {
		if got := c.Reset(`{"all":true}`); got != want {
			t.Errorf("reset %d circuits, want %d", got, want)
		}
	}
	c.WantCircuits("", "shop|/shop/*|", "shop|/pay/*|", "blog|/blog/*|")
	c.WantBody("a", "/shop/", "X-Tenant: a")
}

func TestResetIsAsIfTheCircuitHadNeverFailed(t *testing.T) {
	t.Parallel()
	for name, options := range map[string]string{"default": "", "threshold": "threshold 5", "rate": "failure_rate 90 1h 5"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c, _ := startAPI(t, oneProxy(options))
			for range 5 {
				c.Admitted(1, "/")
				c.Admitted(2, failing)
			}
			for range 2 {
				c.Reset(`{"breaker":"web"}`)
				if got := c.Circuit(ownCircuit); got.Failures != 0 || got.LastFailure != "" || !got.NextProbeAt.IsZero() {
					t.Errorf("after a reset: %+v", got)
				}
				c.Trip(5, failing)
			}
		})
	}
}

func TestResetTakesAnyContentType(t *testing.T) {
	t.Parallel()
	c, _ := startAPI(t, oneProxy("threshold 1"))
	for _, contentType := range []string{"application/x-www-form-urlencoded", "text/plain", "application/json"} {
		c.Trip(1, failing)
		resp := c.Do(c.Request(http.MethodPost, "http://"+c.AdminAddr+"/circuit_breaker/reset",
			`{"route":"*"}`, "Content-Type: "+contentType))
		if strings.TrimSpace(resp.Body) != `{"reset":1}` || resp.Header.Get("Content-Type") != "application/json" {
			t.Fatalf("%s: got %s as %q", contentType, resp, resp.Header.Get("Content-Type"))
		}
	}
}

func TestResetTakesAByteOrderMark(t *testing.T) {
	t.Parallel()
	c, _ := startAPI(t, oneProxy("threshold 1"))
	const selector = `{"route":"*"}`
	for _, body := range []string{"\ufeff" + selector, "\xff\xfe" + strings.Join(strings.Split(selector, ""), "\x00") + "\x00"} {
		c.Trip(1, failing)
		if got := c.Reset(body); got != 1 {
			t.Errorf("%q reset %d circuits, want 1", body, got)
		}
	}
}

func TestBadAdminCallsExplainThemselvesAndChangeNothing(t *testing.T) {
	t.Parallel()
	c := startOutage(t)
	for _, tc := range []struct {
		call, body string
		status     int
		mentions   string
	}{
		{"POST reset", ``, 400, "breaker all"},
		{"POST reset", `{}`, 400, "breaker route key all"},
		{"POST reset", `null`, 400, "breaker all"},
		{"POST reset", `{"all":false}`, 400, "all"},
		{"POST reset", `{"key":null}`, 400, "key"},
		{"POST reset", `{"all":true,"breaker":"shop"}`, 400, "all"},
		{"POST reset", `{"breaker":"shop","kye":"a"}`, 400, "kye key"},
		{"POST reset", `{"breaker":5}`, 400, "breaker"},
		{"POST reset", "{\"key\":\"caf\xe9\"}", 400, "UTF-8"},
		{"POST reset", `breaker=shop`, 400, "JSON"},
		{"POST reset", `{"breaker":"shop"`, 400, "JSON"},
		{"POST reset", `{"breaker":"shop"}{"key":"a"}`, 400, "JSON"},
		{"POST reset", `{"breaker":"shpo"}`, 404, "shpo shop blog"},
		{"POST reset", `{"breaker":""}`, 404, "shop blog"},
		{"POST reset", `{"route":"/shop"}`, 404, "/shop/* /pay/* /blog/*"},
		{"POST reset", `{"route":"*"}`, 404, "/shop/*"},
		{"POST reset", `{"breaker":"shop","route":"/blog/*"}`, 404, "/shop/* /pay/*"},
		{"GET reset", `{"all":true}`, 405, "POST"},
		{"POST circuits", ``, 405, "GET"},
		{"GET circuits?breaker=shpo", ``, 404, "shpo shop blog"},
		{"GET circuits?route=/shop", ``, 404, "/shop/*"},
		{"GET circuits?state=broken", ``, 400, "closed open half_open"},
		{"GET circuits?staet=open", ``, 400, "staet state"},
		{"GET circuits?limit=many", ``, 400, "limit"},
		{"GET circuits?limit=-1", ``, 400, "limit"},
		{"GET circuits?offset=-1", ``, 400, "offset"},
		{"GET circuits?offset=9223372036854775807", ``, 400, "offset"},
	} {
		method, path, _ := strings.Cut(tc.call, " ")
		resp := c.Admin(method, "/circuit_breaker/"+path, tc.body)
		var answer struct {
			Error string `json:"error"`
		}
		if err := json.Unmarshal([]byte(resp.Body), &answer); err != nil || resp.Status != tc.status {
			t.Errorf("%s %s: got %s, want a %d in JSON", tc.call, tc.body, resp, tc.status)
		}
		for word := range strings.FieldsSeq(tc.mentions) {
			if !strings.Contains(answer.Error, word) {
				t.Errorf("%s %s: %q does not mention %q", tc.call, tc.body, answer.Error, word)
			}
		}
		c.WantCircuits("state=open", outageCircuits...)
	}
}

func TestAdminRoutesFollowTheEndpointsAccessRules(t *testing.T) {
	t.Parallel()
	c, _ := startAPI(t, oneProxy("threshold 1"))
	c.Trip(1, failing)
	const path, all = "/circuit_breaker/reset", `{"all":true}`
	resp := c.Do(c.Request(http.MethodPost, "http://"+c.AdminAddr+path, all, "Host: elsewhere.test"))
	if resp.Status != http.StatusForbidden {
		t.Errorf("with a foreign Host: got %s, want 403", resp)
	}
	if resp := c.Do(c.Request(http.MethodPost, path, all)); !resp.Refused() {
		t.Errorf("on the site's port: got %s, want a refusal", resp)
	}
	wantCircuit(t, c, ownCircuit, "open", 1)
}

func TestAdminWithoutAnyDirective(t *testing.T) {
	t.Parallel()
	c := testkit.Start(t, siteOf("respond hello"))
	if resp := c.Admin(http.MethodGet, "/circuit_breaker/circuits", ""); !strings.Contains(resp.Body, `"circuits":[]`) {
		t.Errorf("got %s, want an empty list", resp)
	}
	if got := c.Reset(`{"all":true}`); got != 0 {
		t.Errorf("reset %d circuits, want 0", got)
	}
}

func TestListingDescribesACircuit(t *testing.T) {
	t.Parallel()
	c, _ := startAPI(t, oneProxy("threshold 2"))
	want := api.Circuit{Breaker: "web", Route: "*", State: "closed"}
	if got := c.Circuit(""); got != want {
		t.Errorf("before any request: got %+v, want %+v", got, want)
	}

	c.Admitted(1, "/?status=500")
	want.Failures, want.LastFailure, want.Failed = 1, "status 500", 1
	if got := c.Circuit(""); got != want {
		t.Errorf("after a failure: got %+v, want %+v", got, want)
	}

	before := time.Now().Add(-time.Second)
	c.Trip(1, failing)
	got := c.Circuit("")
	if got.State != "open" || got.LastFailure != "status 503" || got.Refused != 1 ||
		got.OpenedAt.Before(before) || got.OpenedAt.After(time.Now().Add(time.Second)) ||
		got.NextProbeAt.Sub(got.OpenedAt).Round(time.Minute) != time.Hour {
		t.Errorf("got %+v, want it opened just now by a 503, for an hour", got)
	}
}

func TestListingIsPagedWithTheUnhealthyFirst(t *testing.T) {
	t.Parallel()
	c, _ := startAPI(t, oneProxy("threshold 2", "key header X-Tenant"))
	floodKeys(c, failing)
	c.Trip(2, failing, "X-Tenant: zeta")
	const total = 100 + 2

	if page := c.Page(""); len(page.Circuits) != 100 || page.Total != total || page.NextOffset != 100 {
		t.Errorf("got %d of %d, next %d; want 100 of %d, next 100", len(page.Circuits), page.Total, page.NextOffset, total)
	}
	var paged []string
	for offset := 0; len(paged) <= total; {
		page := c.Page(fmt.Sprintf("limit=17&offset=%d", offset))
		for _, circuit := range page.Circuits {
			paged = append(paged, testkit.CircuitID(circuit))
		}
		if offset = page.NextOffset; offset == 0 {
			break
		}
	}
	c.WantCircuits("limit=1000", paged...)
	if paged[0] != "web|*|zeta" || paged[total-1] != "web|*|" {
		t.Errorf("got the order %q, want the open circuit first and the healthy one last", paged)
	}
	c.WantCircuits("offset=5000")
}

// loggedTransitions returns the transitions in the log as "level message breaker|route|key".
func loggedTransitions(c *testkit.Caddy) []string {
	var lines []string
	for _, e := range c.Logs() {
		if e.Logger == "circuit_breaker" && strings.HasPrefix(e.Msg, "circuit_") {
			lines = append(lines, fmt.Sprintf("%s %s %s|%s|%s", e.Level, e.Msg, e.Breaker, e.Route, e.Key))
		}
	}
	return lines
}

func TestOneLogLinePerTransition(t *testing.T) {
	t.Parallel()
	c, _ := startAPI(t, oneProxy("threshold 2", "cooldown 0s", "key header X-Tenant"))
	const (
		opened     = "warn circuit_opened web|*|a"
		halfOpened = "info circuit_half_opened web|*|a"
		closed     = "info circuit_closed web|*|a"
	)
	var want []string
	for i, step := range []struct {
		target string
		logs   []string
	}{
		{"/", nil},
		{failing, nil},
		{failing, []string{opened}},
		{"/?status=502", []string{halfOpened, opened}},
		{"/", []string{halfOpened, closed}},
		{"/", nil},
	} {
		c.Admitted(1, step.target, "X-Tenant: a")
		c.Circuits("") // looking is no transition
		want = append(want, step.logs...)
		if got := loggedTransitions(c); !slices.Equal(got, want) {
			t.Fatalf("after request %d:\n got %q\nwant %q", i+1, got, want)
		}
	}
	if lines := c.Logged("circuit_opened"); !strings.Contains(lines[0].Cause, "status 503") ||
		!strings.Contains(lines[1].Cause, "status 502") {
		t.Errorf("the lines give the wrong causes: %v", lines)
	}
}

func TestConcurrentFailuresAndAResetLogOneLineEach(t *testing.T) {
	t.Parallel()
	c, api := startAPI(t, oneProxy("threshold 2"))
	var inFlight []func() testkit.Response
	for range 10 {
		inFlight = append(inFlight, holdRequest(c, api, failing))
	}
	for _, finish := range inFlight {
		finish()
	}
	c.Reset(`{"all":true}`)
	want := []string{"warn circuit_opened web|*|", "info circuit_closed web|*|"}
	if got := loggedTransitions(c); !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}
