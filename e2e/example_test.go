package e2e

import (
	"net/http"
	"strings"
	"testing"

	"github.com/caddybreaker/caddy-breaker/internal/testkit"
)

// example returns an example's sites on free ports, after replacing pairs of text.
func example(t *testing.T, name string, pairs ...string) string {
	t.Helper()
	_, sites, _ := strings.Cut(repoFile(t, "examples/"+name+".Caddyfile"), "\n}\n") // after the global options
	return strings.NewReplacer(append(pairs, ":8080", ":$port", ":8081", ":$port1", ":8082", ":$port2", ":8083", ":$port3")...).Replace(sites)
}

func TestLLMExampleRetriesOnlyWhatWasNotProcessed(t *testing.T) {
	t.Parallel()
	post := func(c *testkit.Caddy, target string) testkit.Response {
		return c.Do(c.Request(http.MethodPost, target, `{"prompt":"hi"}`, "Authorization: Bearer k"))
	}
	if res := post(testkit.Start(t, example(t, "llm")), "/v1/messages"); res.Body != `{"text":"hello"}` {
		t.Errorf("as it is: %s", res)
	}

	api := testkit.NewUpstream(t, "api")
	c := testkit.Start(t, example(t, "llm", "127.0.0.1:8081", "$api"), api)
	for _, step := range []struct {
		query        string
		status, hits int
	}{
		{"status=429&header=Retry-After:1", 429, 3},
		{"status=429&header=Retry-After:60", 429, 1},
		{"status=500", 500, 1},
	} {
		before := api.Hits()
		if res := post(c, "/v1/messages?"+step.query); res.Status != step.status || api.Hits()-before != step.hits {
			t.Errorf("%s: got %s after %d calls, want %d after %d", step.query, res, api.Hits()-before, step.status, step.hits)
		}
	}
}

func TestTimeoutsExampleLimitsPagesAndNotStreams(t *testing.T) {
	t.Parallel()
	testkit.Start(t, example(t, "timeouts")).WantBody("hello from /page", "/page")

	api := testkit.NewUpstream(t, "api")
	c := testkit.Start(t, example(t, "timeouts", "127.0.0.1:8081", "$api"), api)
	page, events := c.Go("/page?delay=4s"), c.Go("/events?delay=4s")
	if page, events := page(), events(); page.Status != http.StatusGatewayTimeout || events.Status != http.StatusOK {
		t.Errorf("the page got %s and the stream %s", page, events)
	}
}

func TestReferenceJSONLoads(t *testing.T) {
	t.Parallel()
	handler := fencedIn(t, "docs/reference.md", "json")[0]
	api := testkit.NewUpstream(t, "api")
	c := testkit.Start(t, `{"apps":{"http":{"servers":{"s":{"listen":["127.0.0.1:$port"],"routes":[{"handle":[`+
		handler+`,{"handler":"reverse_proxy","upstreams":[{"dial":"$api"}]}]}]}}}}}`, api)
	c.WantBody("api", "/")
	if res := c.Get("/other?status=500"); res.Body != "Back soon" {
		t.Errorf("a failure got %s", res)
	}
}
