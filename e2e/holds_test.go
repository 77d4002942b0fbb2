package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/caddybreaker/caddy-breaker/internal/api"
	"github.com/caddybreaker/caddy-breaker/internal/testkit"
)

const (
	perTenant        = "key header X-Tenant"
	tenantA, tenantB = "X-Tenant: a", "X-Tenant: b"
)

// operate makes an admin call that has to work: a POST if it has a body.
func operate[Answer any](t *testing.T, c *testkit.Caddy, call, body string) Answer {
	t.Helper()
	method := http.MethodPost
	if body == "" {
		method = http.MethodGet
	}
	resp := c.Admin(method, api.Prefix+call, body)
	var answer Answer
	if err := json.Unmarshal([]byte(resp.Body), &answer); err != nil || resp.Status != http.StatusOK {
		t.Fatalf("%s %s: got %s (%v)", call, body, resp, err)
	}
	return answer
}

func placeHold(t *testing.T, c *testkit.Caddy, call, body string) api.Hold {
	t.Helper()
	return operate[api.Hold](t, c, call, body)
}

func wantLifted(t *testing.T, c *testkit.Caddy, selector string, want int) {
	t.Helper()
	if got := operate[api.ResetAnswer](t, c, "reset", selector).Lifted; got != want {
		t.Fatalf("reset %s lifted %d holds, want %d", selector, got, want)
	}
}

func wantRejected(t *testing.T, c *testkit.Caddy, call, body string, status int, words string) {
	t.Helper()
	if resp := c.Admin(http.MethodPost, api.Prefix+call, body); resp.Status != status || !strings.Contains(resp.Body, words) {
		t.Errorf("%s %.80s: got %s, want %d with %q", call, body, resp, status, words)
	}
}

func listedRow(t *testing.T, c *testkit.Caddy, query string) api.Circuit {
	t.Helper()
	rows := operate[api.CircuitList](t, c, "circuits?"+query, "").Circuits
	if len(rows) != 1 {
		t.Fatalf("%q selects %+v, want one circuit", query, rows)
	}
	return rows[0]
}

func TestHoldOpenRefusesFutureKeysAndSendsNoProbe(t *testing.T) {
	t.Parallel()
	c, upstream := startAPI(t, oneProxy(perTenant, "cooldown 0s"))
	hold := placeHold(t, c, "open", `{"breaker":"web","reason":"database migration"}`)
	for _, tenant := range []string{"X-Other: 1", tenantA, tenantB} {
		resp := c.WantRefused("/", tenant)
		if resp.Header.Get("Retry-After") != "30" || strings.Contains(resp.Body, "migration") {
			t.Errorf("got %s %v, want Retry-After 30 and no word of the reason", resp, resp.Header)
		}
	}
	if upstream.Hits() != 0 {
		t.Errorf("the upstream got %d requests", upstream.Hits())
	}
	row := listedRow(t, c, "state=open")
	if row.Cause != "held open by an operator: database migration" || row.Hold == nil || !row.Hold.Since.Equal(hold.Since) || !row.Hold.Until.IsZero() {
		t.Errorf("listed as %+v", row)
	}
}

func TestHoldOnOneKeyOrEndpoint(t *testing.T) {
	t.Parallel()
	c, _ := startAPI(t, oneProxy(perTenant))
	placeHold(t, c, "open", `{"key":"a"}`)
	placeHold(t, c, "open", `{"key":"GET /reports/:id"}`)
	c.WantRefused("/", tenantA)
	c.WantRefused("/reports/7")
	c.WantBody("api", "/", tenantB)
	c.WantBody("api", "/")
	c.WantCircuits("state=open", "web|*|a", "web|*|GET /reports/:id")
}

func TestHoldClosedAdmitsWhateverFails(t *testing.T) {
	t.Parallel()
	c, _ := startAPI(t, oneProxy(perTenant, "threshold 1"))
	c.Trip(1, failing, tenantA)
	placeHold(t, c, "close", `{"route":"*"}`)
	c.Admitted(10, failing, tenantA)
	c.Admitted(10, failing, tenantB)
	c.WantCircuits("state=open")
	if row := listedRow(t, c, "key=a"); row.Cause != "held closed by an operator" {
		t.Errorf("listed as %+v", row)
	}
	wantLifted(t, c, `{"route":"*"}`, 1)
	c.Trip(1, failing, tenantA)
}

func TestHoldClosedShowsOnTheBrokenEndpointsThatItAdmits(t *testing.T) {
	t.Parallel()
	c, _ := startAPI(t, oneProxy(perTenant))
	c.Trip(5, "/broken?status=500", tenantA)
	c.WantCircuits("state=open", "web|*|a GET /broken")
	placeHold(t, c, "close", `{"key":"a"}`)
	c.Admitted(3, "/broken?status=500", tenantA)
	c.WantCircuits("state=open")
}

func TestHoldsExpire(t *testing.T) {
	t.Parallel()
	c, _ := startAPI(t, oneProxy(perTenant, "threshold 1"))
	if hold := placeHold(t, c, "open", `{"key":"a","for":"1h"}`); hold.Until.Sub(hold.Since) != time.Hour {
		t.Errorf("got %+v, want an hour", hold)
	}
	if wait, _ := strconv.Atoi(c.WantRefused("/", tenantA).Header.Get("Retry-After")); wait < 3000 || wait > 3600 {
		t.Errorf("Retry-After is %d, want the rest of the hour", wait)
	}

	c.Trip(1, failing, tenantB)
	opened, closed := placeHold(t, c, "open", `{"key":"a","for":"500ms"}`), placeHold(t, c, "close", `{"key":"b","for":"500ms"}`)
	testkit.Eventually(t, "a to be admitted", func() bool { return !c.Get("/", tenantA).Refused() })
	if time.Now().Before(opened.Until) {
		t.Error("the hold ended early")
	}
	time.Sleep(time.Until(closed.Until))
	c.WantRefused("/", tenantB)
	wantLifted(t, c, `{"breaker":"web"}`, 0)
}

func TestHoldThatCameLastApplies(t *testing.T) {
	t.Parallel()
	c, _ := startAPI(t, oneProxy(perTenant))
	placeHold(t, c, "open", `{"breaker":"web"}`)
	placeHold(t, c, "close", `{"key":"a"}`)
	c.WantBody("api", "/", tenantA)
	c.WantRefused("/", tenantB)
	placeHold(t, c, "open", `{"route":"*"}`)
	c.WantRefused("/", tenantA)
}

func TestHoldsAreLiftedOnlyByAResetThatNamesThem(t *testing.T) {
	t.Parallel()
	c, _ := startAPI(t, oneProxy(perTenant))
	placeHold(t, c, "open", `{"breaker":"web"}`)
	wantLifted(t, c, `{"all":true}`, 0)
	c.WantRefused("/", tenantA)

	const exception = "0 circuits and made an exception to 1 hold, still in force for any other circuits"
	if done := operate[api.ResetAnswer](t, c, "reset", `{"key":"a"}`); done.Lifted != 1 || done.String() != exception {
		t.Fatalf("the reset of one key lifted %d: %s", done.Lifted, done)
	}
	c.Restart()
	c.WantBody("api", "/", tenantA)
	c.WantRefused("/", tenantB)

	wantLifted(t, c, `{"breaker":"web"}`, 1)
	c.Restart()
	c.WantBody("api", "/", tenantB)
	wantLifted(t, c, `{"breaker":"web"}`, 0)
}

func TestHoldOutlastsItsRoute(t *testing.T) {
	t.Parallel()
	site := func(path string) string {
		return fmt.Sprintf(":$port {\ncircuit_breaker web\nreverse_proxy %s $api\n}", path)
	}
	c, _ := startAPI(t, site("/old"))
	placeHold(t, c, "open", `{"route":"/old"}`)
	for _, meanwhile := range []string{site("/new"), ":$port {\nrespond nothing\n}"} {
		c.MustReload(meanwhile)
		c.Admitted(1, "/new")
		c.MustReload(site("/old"))
		c.WantRefused("/old")
	}

	c.MustReload(site("/new"))
	wantRejected(t, c, "open", `{"route":"/old"}`, http.StatusNotFound, "/new")
	wantLifted(t, c, `{"route":"/old"}`, 1)
	wantRejected(t, c, "reset", `{"route":"/old"}`, http.StatusNotFound, "/new")
	c.MustReload(site("/old"))
	c.WantBody("api", "/old")
}

func TestHoldUnderShadowRefusesNothing(t *testing.T) {
	t.Parallel()
	c, _ := startAPI(t, oneProxy("shadow"))
	placeHold(t, c, "open", `{"breaker":"web"}`)
	c.WantBody("api", "/")
	c.MustReload(oneProxy())
	c.WantRefused("/")
}

func TestHoldRequestsThatAreWrongChangeNothing(t *testing.T) {
	t.Parallel()
	c, _ := startAPI(t, oneProxy())
	for body, words := range map[string]string{
		`{}`:                       "selector is empty",
		`{"for":"1m"}`:             "selector is empty",
		`{"all":true}`:             "unknown field",
		`{"route":"*","key":null}`: "null",
		`{"route":"*","for":""}`:   "positive duration",
		`{"route":"*","for":"0s"}`: "positive duration",
		`{"route":"*","for":"10"}`: "positive duration",
		`{"route":"*","for":600}`:  "10m",
		`{"route":"*","reason":"` + strings.Repeat("x", 1001) + `"}`: "1000 bytes",
	} {
		wantRejected(t, c, "open", body, http.StatusBadRequest, words)
	}
	wantRejected(t, c, "open", `{"breaker":"wbe"}`, http.StatusNotFound, "web")
	wantRejected(t, c, "open", strings.Repeat(" ", 65<<10), http.StatusRequestEntityTooLarge, "65536")
	c.WantBody("api", "/")
}
