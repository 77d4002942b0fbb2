package e2e

import (
	"crypto/rand"
	"encoding/hex"
	"fmt"
	"io"
	"maps"
	mathrand "math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/caddybreaker/caddy-breaker/internal/testkit"
)

// randomText is made once, which under the race detector takes a second.
var randomText = sync.OnceValue(func() string {
	noise := make([]byte, 2<<20)
	_, _ = rand.Read(noise)
	return hex.EncodeToString(noise)
})

// randomBody returns up to 3 MiB of text in which any misplaced piece shows.
func randomBody(size int) string { return randomText()[mathrand.N(1<<20):][:size] }

func (l *lane) put(body string, chunked bool) testkit.Response {
	l.t.Helper()
	req := l.request(http.MethodPut, "/a%2Fb?q=1", strings.NewReader(body))
	if chunked {
		req.ContentLength = -1
	}
	return l.send(req).answer()
}

// wantCopies checks that the upstream got n requests, all alike and with this body.
func (l *lane) wantCopies(seen []seenAttempt, n int, body string) {
	l.t.Helper()
	if len(seen) != n {
		l.t.Fatalf("the upstream got %d requests with %d bytes, want %d", len(seen), len(body), n)
	}
	for i, got := range seen {
		if got.body != body {
			l.t.Fatalf("attempt %d had %d bytes that are not the client's %d", i+1, len(got.body), len(body))
		}
		if first := seen[0]; got.target != first.target || !maps.EqualFunc(got.header, first.header, slices.Equal) {
			l.t.Fatalf("attempt %d was %s %v, the first %s %v", i+1, got.target, got.header, first.target, first.header)
		}
	}
}

func TestRetrySendsTheSameBytes(t *testing.T) {
	t.Parallel()
	spec := laneSpec{breaker: neverTrip + quickRetry(""), proxy: "header_up +X-Added once"}
	eachLane(t, spec, everyWire, everyHop, func(_ *testing.T, l *lane) {
		for _, size := range []int{0, 1, 4000, 70_000, 1 << 20} {
			for _, chunked := range []bool{false, true} {
				if chunked && l.spec.hop == hopFastCGI && size > 4096 {
					continue // Caddy answers 411
				}
				body, seen := randomBody(size), l.script(replyBusy, replyBusy, replyGood)
				l.wantStatus(l.put(body, chunked), http.StatusOK)
				l.wantCopies(seen(), 3, body)
			}
		}
	})
}

func TestRetrySendsABodyPastMaxBodyOnce(t *testing.T) {
	t.Parallel()
	eachWire(t, laneSpec{breaker: neverTrip + "; max_body 10KiB" + quickRetry("")}, func(_ *testing.T, l *lane) {
		for size, attempts := range map[int]int{10 << 10: 3, 10<<10 + 1: 1, 3 << 20: 1} {
			for _, chunked := range []bool{false, true} {
				body, seen := randomBody(size), l.script(replyBusy)
				l.wantStatus(l.put(body, chunked), http.StatusServiceUnavailable)
				l.wantCopies(seen(), attempts, body)
			}
		}
	})
}

// The first attempt fails while the client is still sending.
func TestRetryOfAnUploadUnderWay(t *testing.T) {
	t.Parallel()
	eachLane(t, laneSpec{breaker: neverTrip + quickRetry("")}, everyWire, httpHops, func(t *testing.T, l *lane) {
		failed := make(chan struct{})
		l.up.Handle(func(w http.ResponseWriter, r *http.Request) {
			if l.up.Hits() > 1 {
				echoUpload(w, r)
				return
			}
			defer close(failed)
			_, _ = io.CopyN(io.Discard, r.Body, 1000)
			_ = http.NewResponseController(w).EnableFullDuplex()
			replyBusy(w, r)
			flushText(w, "")
		})
		f, body := l.upload(http.MethodPut, "/")
		<-failed
		finishUpload(body)
		if resp := f.answer(); resp.Status != http.StatusOK || resp.Body != uploadStart+uploadEnd {
			t.Errorf("got %d with %d bytes, want the whole upload back", resp.Status, len(resp.Body))
		}
	})
}

// tainted is a failed answer with the word "tainted" in every part.
func tainted(size int) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Set-Cookie", "session=tainted")
		w.Header().Set("Content-Type", "text/tainted")
		w.Header().Set("Trailer", "X-Announced-tainted")
		w.WriteHeader(http.StatusServiceUnavailable)
		flushText(w, "tainted")
		flushText(w, strings.Repeat(" tainted", size/8))
		w.Header().Set("X-Announced-tainted", "tainted")
		w.Header().Set(http.TrailerPrefix+"X-Surprise", "tainted")
	}
}

func TestRetryLeaksNothingOfADiscardedAttempt(t *testing.T) {
	t.Parallel()
	spec := laneSpec{breaker: neverTrip + quickRetry(""), site: "header X-Site kept; encode gzip"}
	eachLane(t, spec, everyWire, everyHop, func(t *testing.T, l *lane) {
		for _, size := range []int{0, 3 << 20} {
			l.script(tainted(size), replyWith(http.StatusBadGateway, "tainted", "ETag", `"tainted"`), replyGood)
			f := l.begin("/", "TE: trailers", "Accept-Encoding: gzip")
			resp := f.answer()
			all := strings.ToLower(fmt.Sprint(resp.Header, f.stream().Trailer))
			if resp.Status != http.StatusOK || resp.Body != "good" || strings.Contains(all, "tainted") {
				t.Fatalf("got %s with %s", resp, all)
			}
			if len(resp.Header.Values("Via")) != 1 || len(resp.Header.Values("X-Site")) != 1 {
				t.Fatalf("got %v, want Via and X-Site once each", resp.Header)
			}
		}
	})
}

func TestRetryEndsWithTheLastRealAnswer(t *testing.T) {
	t.Parallel()
	l := startLane(t, laneSpec{breaker: neverTrip + quickRetry(""), proxy: freshConnections})
	last := replyWith(http.StatusInternalServerError, "last", "Set-Cookie", "from=last")
	for name, handlers := range map[string][]http.HandlerFunc{
		"from the last attempt":     {tainted(0), dropRequest, last},
		"before a connection error": {tainted(0), last, dropRequest},
	} {
		l.script(handlers...)
		resp := l.get("/")
		if cookies := resp.Header.Values("Set-Cookie"); resp.Status != http.StatusInternalServerError ||
			resp.Body != "last" || !slices.Equal(cookies, []string{"from=last"}) {
			t.Errorf("%s: got %s with cookies %q", name, resp, cookies)
		}
	}
}

func TestRetryLeavesAnAnswerThatHasBegun(t *testing.T) {
	t.Parallel()
	eachWire(t, laneSpec{breaker: neverTrip + quickRetry("")}, func(_ *testing.T, l *lane) {
		l.script(breakOff, replyGood)
		l.wantHits(1, func() { l.begin("/").wantBroken() })
	})
}

func TestRetryGetsPastAFailedAnswerThatNeverEnds(t *testing.T) {
	t.Parallel()
	eachHop(t, laneSpec{breaker: neverTrip + quickRetry("")}, func(_ *testing.T, l *lane) {
		for _, rest := range []http.HandlerFunc{testkit.Hang, endlessDownload} {
			l.script(func(w http.ResponseWriter, r *http.Request) {
				tainted(0)(w, r)
				rest(w, r)
			}, replyGood)
			l.wantAttempts(2, http.StatusOK, http.MethodPut, "/")
		}
	})
}

func TestRetryRunsHandleResponseAfresh(t *testing.T) {
	t.Parallel()
	l := startLane(t, laneSpec{
		breaker: neverTrip + quickRetry(""),
		proxy:   "handle_response {; handle /page {; rewrite /rewritten; copy_response; }; handle {; respond lost; }; }",
	})
	seen := l.script(replyBusy, replyGood)
	if resp := l.get("/page"); resp.Body != "good" {
		t.Errorf("got %s, want the second answer", resp)
	}
	l.wantCopies(seen(), 2, "")
}

func TestRetryOfAWebSocketHandshake(t *testing.T) {
	t.Parallel()
	eachWire(t, laneSpec{breaker: neverTrip + quickRetry(""), options: extendedConnect}, func(_ *testing.T, l *lane) {
		l.script(replyBusy, echoSocket)
		socket := l.dialSocket("/")
		if l.spec.wire != wireH1 { // CONNECT is not a method that is retried
			l.wantStatus(socket.answer, http.StatusServiceUnavailable)
			return
		}
		l.wantStatus(socket.answer, http.StatusSwitchingProtocols)
		socket.wantEcho()
	})
}

// Keeping all of these would take 500 MiB. The bound is 64 MiB, and a thousand
// proxied connections need about 120 MiB of their own.
func TestRetryKeepsBoundedMemoryForSlowUploads(t *testing.T) {
	const uploads, sent, boundMiB = 1000, 512 << 10, 300
	l := startLane(t, laneSpec{breaker: neverTrip + quickRetry("")})
	var stalled atomic.Int64
	l.up.Handle(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.CopyN(io.Discard, r.Body, sent/2+sent/4)
		stalled.Add(1)
		testkit.Hang(w, r)
	})
	start := fmt.Sprintf("PUT / HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s", sent+1, randomBody(sent))
	var conns []io.Closer
	for range uploads {
		conn, _ := l.raw(start)
		conns = append(conns, conn)
	}
	testkit.Eventually(t, "every upload to stall", func() bool { return stalled.Load() == uploads })
	if live, _ := l.memory(); live > boundMiB {
		t.Errorf("Caddy holds %d MiB, want under %d", live, boundMiB)
	}

	for _, conn := range conns {
		_ = conn.Close()
	}
	l.awaitInside(0)
	body, seen := randomBody(1<<20), l.script(replyBusy, replyGood)
	l.wantStatus(l.put(body, false), http.StatusOK) // the room has come back
	l.wantCopies(seen(), 2, body)
}
