package e2e

import (
	"io"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/caddybreaker/caddy-breaker/internal/testkit"
)

// staleBreaker never opens, so that a test can end an outage at will.
func staleBreaker(options ...string) string {
	return "circuit_breaker {\n" + neverTrip + "\nstale\n" + strings.Join(options, "\n") + "\n}\n"
}

func startStale(t *testing.T, options ...string) (*testkit.Caddy, *testkit.Upstream) {
	t.Helper()
	return startAPI(t, siteOf(staleBreaker(options...)+"reverse_proxy $api"))
}

// answeredWith is a target that a testkit upstream answers with these headers.
func answeredWith(headers ...string) string { return "/?" + url.Values{"header": headers}.Encode() }

const publicly = "Cache-Control: public"

func isStale(resp testkit.Response) bool {
	return strings.Contains(strings.Join(resp.Header.Values("Cache-Status"), ","), "detail=stale-if-error")
}

func wantStale(t *testing.T, resp testkit.Response, body string) testkit.Response {
	t.Helper()
	if resp.Status != http.StatusOK || resp.Body != body || !isStale(resp) || resp.Header.Get("Age") == "" {
		t.Fatalf("got %s with %v, want a stale %.100q", resp, resp.Header, body)
	}
	return resp
}

func wantNoCopy(t *testing.T, resp testkit.Response) {
	t.Helper()
	if resp.Status != http.StatusServiceUnavailable || isStale(resp) {
		t.Fatalf("got %s with %v, want the failure itself", resp, resp.Header)
	}
}

func wantFields(t *testing.T, resp testkit.Response, pairs ...string) {
	t.Helper()
	for i := 0; i < len(pairs); i += 2 {
		if got := strings.Join(resp.Header.Values(pairs[i]), ", "); got != pairs[i+1] {
			t.Errorf("%s is %q, want %q", pairs[i], got, pairs[i+1])
		}
	}
}

func TestStaleIsTheLastGoodAnswerAndOnlyForFailures(t *testing.T) {
	t.Parallel()
	c, api := startStale(t)
	large := randomBody(200 << 10)
	for _, body := range []string{"one", "one", "two", "tw", "twofold", "", large, large[:100<<10], large[:100<<10] + "!"} {
		api.Handle(replyWith(http.StatusOK, body, "Cache-Control", "max-age=600"))
		if resp := c.Get("/"); resp.Body != body || isStale(resp) {
			t.Fatalf("a healthy upstream said %.20q, and the client got %s", body, resp)
		}
		api.Handle(replyBusy)
		wantStale(t, c.Get("/"), body)
	}
	wantNoCopy(t, c.Get("/?other"))
	wantNoCopy(t, c.Get("/", "Host: other.example"))
	wantNoCopy(t, c.Do(c.Request("POST", "/", "")))
	wantNoCopy(t, c.Do(c.Request("GET", "/", "a query in the body")))
	for _, status := range []int{400, 429, 501} {
		api.SetStatus(status)
		if resp := c.Get("/"); resp.Status != status {
			t.Errorf("the upstream said %d, and the client got %s", status, resp)
		}
	}
}

func TestStaleSkipsWhatMustNotBeKept(t *testing.T) {
	t.Parallel()
	c, api := startStale(t, "max_body 1KiB")
	answers := map[string]http.HandlerFunc{
		"201":       replyWith(http.StatusCreated, "x"),
		"206":       replyWith(http.StatusPartialContent, "x", "Content-Range", "bytes 0-0/9"),
		"too large": replyWith(http.StatusOK, randomBody(1025)),
		"too large, chunked": func(w http.ResponseWriter, _ *http.Request) {
			flushText(w, randomBody(1000))
			flushText(w, randomBody(1000))
		},
		"cut off": breakOff,
		"long stream": func(w http.ResponseWriter, _ *http.Request) {
			flushText(w, "a")
			time.Sleep(2 * time.Second)
		},
		"trailers": func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Trailer", "Sum")
			flushText(w, "a")
			w.Header().Set("Sum", "1")
		},
	}
	for _, line := range []string{
		"Cache-Control: no-store", "Cache-Control: max-age=9, Private", `Cache-Control: no-cache="a,b"`,
		"Cache-Control: public, must-revalidate", "Cache-Control: proxy-revalidate", "Cache-Control: s-maxage=0",
		"Cache-Control: stale-if-error=0", "Cache-Control: max-age=9; no-store", "Vary: Accept, *", "Vary: Accept Cookie",
		"Set-Cookie: a=b", "Content-Type: text/event-stream; charset=utf-8",
	} {
		name, value, _ := strings.Cut(line, ": ")
		answers[line] = replyWith(http.StatusOK, "x", name, value)
	}
	for name, answer := range answers {
		t.Run(name, func(t *testing.T) {
			target := "/" + url.PathEscape(name)
			api.Handle(answer)
			_, _ = c.Try(c.Request("GET", target, "")) // one of them breaks off
			api.Handle(replyBusy)
			wantNoCopy(t, c.Get(target))
		})
	}

	api.Handle(replyGood)
	c.Get("/asked", "Cache-Control: no-store")
	c.Do(c.Request("HEAD", "/head", ""))
	api.Handle(replyBusy)
	wantNoCopy(t, c.Get("/asked"))
	wantNoCopy(t, c.Get("/head"))
}

func TestStaleCopyIsDroppedOrSurvives(t *testing.T) {
	t.Parallel()
	c, api := startStale(t, "max_body 1KiB")
	for i, test := range []struct {
		method   string
		answer   http.HandlerFunc
		survives bool
	}{
		{"POST", replyWith(201, ""), false},
		{"POST", replyWith(303, ""), false},
		{"PUT", replyWith(204, ""), false},
		{"PATCH", replyGood, false},
		{"DELETE", replyGood, false},
		{"GET", replyWith(401, ""), false},
		{"GET", replyWith(403, ""), false},
		{"HEAD", replyWith(404, ""), false},
		{"GET", replyWith(410, ""), false},
		{"GET", replyWith(302, "", "Location", "/login"), false},
		{"GET", replyWith(200, "new", "Cache-Control", "no-store"), false},
		{"GET", replyWith(200, randomBody(5000)), false},
		{"POST", replyWith(422, ""), true},
		{"PUT", replyBusy, true},
		{"OPTIONS", replyGood, true},
		{"HEAD", replyGood, true},
		{"GET", replyWith(429, ""), true},
		{"GET", breakOff, true},
	} {
		t.Run(strconv.Itoa(i)+test.method, func(t *testing.T) {
			target := "/" + strconv.Itoa(i)
			api.Handle(replyWith(http.StatusOK, "old", "Cache-Control", "public"))
			c.Get(target)
			api.Handle(test.answer)
			_, _ = c.Try(c.Request(test.method, target, ""))
			api.Handle(replyBusy)
			if test.survives {
				wantStale(t, c.Get(target), "old")
			} else {
				wantNoCopy(t, c.Get(target))
			}
		})
	}
}

func TestStaleWriteDropsEveryCallersCopyAndOutrunsSlowReads(t *testing.T) {
	t.Parallel()
	c, api := startStale(t)
	c.Get("/known", "Cookie: ada")
	for _, target := range []string{"/known", "/new"} {
		api.Handle(replyGood)
		finish := holdRequest(c, api, target, "Cookie: bob")
		c.Do(c.Request("PUT", target, "x", "Cookie: eve"))
		c.Get(target, "Cookie: eve")
		finish()

		api.Handle(replyBusy)
		wantNoCopy(t, c.Get(target, "Cookie: ada"))
		wantNoCopy(t, c.Get(target, "Cookie: bob"))
		wantStale(t, c.Get(target, "Cookie: eve"), "good")
	}
}

func TestStaleSlowReadLeavesANewerCopyAlone(t *testing.T) {
	t.Parallel()
	c, api := startStale(t)
	finish := holdRequest(c, api, "/")
	c.Get("/")
	api.Handle(replyWith(http.StatusOK, "asked for earlier"))
	finish()
	api.Handle(replyBusy)
	wantStale(t, c.Get("/"), "api")
}

func TestStaleLifetimes(t *testing.T) {
	t.Parallel()
	c, api := startStale(t)
	aged := func(control string) string { return answeredWith("Age: 100", "Cache-Control: "+control) }
	lasting := []string{aged("max-age=1"), aged("max-age=90, stale-if-error=600"), aged("s-maxage=1, stale-if-error=600"), aged("s-maxage=600")}
	brief := []string{aged("max-age=90, stale-if-error=11"), aged("s-maxage=101"), aged("stale-if-error=50")}
	for _, target := range append(brief, lasting...) {
		c.Get(target)
	}
	api.Handle(replyBusy)
	time.Sleep(time.Second)
	for _, target := range brief {
		wantNoCopy(t, c.Get(target))
	}
	for _, target := range lasting {
		if age, _ := strconv.Atoi(wantStale(t, c.Get(target), "api").Header.Get("Age")); age < 101 || age > 160 {
			t.Errorf("Age is %d a second after it was 100", age)
		}
	}
	wantNoCopy(t, c.Get(lasting[0], "Cache-Control: stale-if-error=60"))
	wantStale(t, c.Get(lasting[0], "Cache-Control: max-age=0, stale-if-error=600"), "api")

	c.MustReload(siteOf(staleBreaker("stale 1s") + "reverse_proxy $api"))
	wantNoCopy(t, c.Get(lasting[0]))
}

func TestStaleIsRenewedByTheSameAnswerOrA304(t *testing.T) {
	t.Parallel()
	c, api := startStale(t)
	api.Handle(replyWith(http.StatusOK, "kept", "Etag", `"1"`, "Age", "500"))
	for target, etag := range map[string]string{"/same": `"1"`, "/other": `"2"`, "/again": ""} {
		api.Handle(replyWith(http.StatusOK, "kept", "Etag", `"1"`, "Age", "500"))
		c.Get(target)
		time.Sleep(100 * time.Millisecond)
		api.Handle(replyWith(http.StatusNotModified, "", "Etag", etag))
		if etag == "" {
			api.Handle(replyWith(http.StatusOK, "kept", "Etag", `"1"`))
		}
		c.Get(target, "If-None-Match: "+etag)
		api.Handle(replyBusy)
		age, _ := strconv.Atoi(wantStale(t, c.Get(target), "kept").Header.Get("Age"))
		if renewed := age < 500; renewed != (target != "/other") {
			t.Errorf("%s has Age %d", target, age)
		}
	}
}

func TestStaleTakesUpWhatA304Says(t *testing.T) {
	t.Parallel()
	c, api := startStale(t)
	const modified, policy = "Wed, 01 Jan 2020 00:00:00 GMT", "Content-Security-Policy"
	confirmed := func(target, control string, says ...string) testkit.Response {
		api.Handle(replyWith(http.StatusOK, "kept", "Cache-Control", control, "Last-Modified", modified, policy, "old"))
		c.Get(target)
		time.Sleep(100 * time.Millisecond)
		api.Handle(replyWith(http.StatusNotModified, "", append(says, policy, "new", "Content-Encoding", "br")...))
		c.Get(target, "If-Modified-Since: "+modified)
		api.Handle(replyBusy)
		return c.Get(target)
	}
	for target, test := range map[string]struct {
		control, want string
		says          []string
	}{
		"/private":         {"max-age=0", "new", []string{"Last-Modified", modified}},
		"/public":          {"public", "new", []string{"Last-Modified", modified, "Cache-Control", "public"}},
		"/for-one-caller":  {"public", "old", []string{"Last-Modified", modified}},
		"/another-version": {"max-age=0", "old", []string{"Last-Modified", modified, "Etag", `"2"`}},
		"/no-validator":    {"max-age=0", "old", nil},
	} {
		t.Log(target)
		wantFields(t, wantStale(t, confirmed(target, test.control, test.says...), "kept"), policy, test.want, "Content-Encoding", "")
	}
	wantNoCopy(t, confirmed("/withdrawn", "public", "Last-Modified", modified, "Cache-Control", "no-store"))
}

func TestStaleIsDatedWhenItCameAndOutlastsAQuery(t *testing.T) {
	t.Parallel()
	c, api := startStale(t)
	api.Handle(func(w http.ResponseWriter, _ *http.Request) {
		w.Header()["Date"] = nil
		w.Header().Set("Cache-Control", "max-age=600")
		io.WriteString(w, "kept")
	})
	c.Get("/")
	c.Do(c.Request("QUERY", "/", "a question"))
	came := time.Now()
	time.Sleep(1100 * time.Millisecond)
	api.Handle(replyBusy)
	header := wantStale(t, c.Get("/"), "kept").Header
	if date, err := http.ParseTime(header.Get("Date")); err != nil || date.After(came) || !strings.Contains(header.Get("Cache-Status"), "fwd=bypass") {
		t.Errorf("a fresh copy from before %v has %v", came, header)
	}
}

func TestStaleGoesByTheRequestBeforeHandleResponseEditsIt(t *testing.T) {
	t.Parallel()
	c, api := startAPI(t, siteOf(staleBreaker()+
		"reverse_proxy $api {\nhandle_response {\nrequest_header -Authorization\nrewrite * /elsewhere\ncopy_response\n}\n}"))
	c.WantBody("api", "/", "Authorization: ann")
	c.WantBody("api", "/elsewhere", "Authorization: bob")
	api.Handle(replyBusy)
	wantStale(t, c.Get("/", "Authorization: ann"), "api")
	wantNoCopy(t, c.Get("/elsewhere"))
}

func TestStaleSurvivesReloadsAndTakesUpMaxSize(t *testing.T) {
	t.Parallel()
	c, api := startStale(t)
	body := randomBody(100 << 10)
	api.Handle(replyWith(http.StatusOK, body))
	c.Get("/")
	api.Handle(replyBusy)

	tiny := siteOf(staleBreaker("stale {\nmax_size 10KiB\n}") + "reverse_proxy $api")
	if c.Reload(tiny+"http://$api {\nrespond taken\n}\n:$port1 {\ntls /no/cert /no/key\n}") == nil {
		t.Fatal("a broken config loaded")
	}
	wantStale(t, c.Get("/"), body)
	c.MustReload(siteOf(staleBreaker("stale 2h") + "reverse_proxy $api"))
	wantStale(t, c.Get("/"), body)
	c.MustReload(tiny)
	wantNoCopy(t, c.Get("/"))
}

func TestStaleDelaysNoChunk(t *testing.T) {
	t.Parallel()
	c, api := startStale(t)
	seen := make(chan struct{})
	api.Handle(func(w http.ResponseWriter, r *http.Request) {
		flushText(w, "first")
		select {
		case <-seen:
		case <-r.Context().Done():
		}
	})
	resp, err := c.Client.Do(c.Request("GET", "/", ""))
	if err != nil {
		t.Fatal(err)
	}
	defer resp.Body.Close()
	defer close(seen)
	if _, err := io.ReadFull(resp.Body, make([]byte, len("first"))); err != nil {
		t.Fatal(err)
	}
}

func TestStaleIsLeftOutUnderShadow(t *testing.T) {
	t.Parallel()
	c, api := startStale(t, "shadow", "fallback {\nrespond sorry 200\n}")
	c.Get("/")
	api.Handle(replyBusy)
	wantNoCopy(t, c.Get("/"))
}

func TestStaleOnEveryProtocol(t *testing.T) {
	t.Parallel()
	eachWire(t, laneSpec{breaker: neverTrip + "; stale"}, func(t *testing.T, l *lane) {
		l.script(replyWith(http.StatusOK, "good", "Cache-Control", "public"), replyBusy)
		l.get("/kept")
		testkit.Eventually(t, "the copy to serve", func() bool { return isStale(l.get("/kept")) })
		wantStale(t, l.get("/kept"), "good")
	})
}
