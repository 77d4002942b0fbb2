package e2e

import (
	"compress/gzip"
	"context"
	"io"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"strings"
	"testing"
	"time"

	"github.com/caddybreaker/caddy-breaker/internal/testkit"
)

// A trafficKind is one way of using HTTP.
type trafficKind struct {
	name string
	// request builds a request of this kind.
	request func(l *lane, path string) *http.Request
	// exchange has the upstream answer it well, and checks what the client gets.
	exchange func(l *lane, req *http.Request)
}

func trafficGet(headers ...string) func(*lane, string) *http.Request {
	return func(l *lane, path string) *http.Request { return l.request(http.MethodGet, path, nil, headers...) }
}

var trafficText = strings.Repeat("0123456789abcdef", 1024)

func trafficPost(headers ...string) func(*lane, string) *http.Request {
	return func(l *lane, path string) *http.Request {
		return l.request(http.MethodPost, path, strings.NewReader(trafficText), headers...)
	}
}

var trafficKinds = []trafficKind{
	{"GET", trafficGet(), exchangePlain},
	{"POST", trafficPost(), exchangeEcho},
	{"chunked POST", func(l *lane, path string) *http.Request {
		req := trafficPost()(l, path)
		req.ContentLength = -1
		return req
	}, exchangeEcho},
	{"100-continue", trafficPost("Expect: 100-continue"), exchangeEcho},
	{"103", trafficGet(), exchangeEarlyHints},
	{"trailers", trafficGet("TE: trailers"), exchangeTrailers},
	{"SSE", trafficGet(), exchangeEvents},
	{"SSE through encode", trafficGet("Accept-Encoding: gzip"), exchangeEvents},
	{"encode", trafficGet("Accept-Encoding: gzip"), exchangeEncoded},
}

func TestTrafficPassesTripsAndProbes(t *testing.T) {
	t.Parallel()
	test := func(_ *testing.T, l *lane) {
		for _, kind := range trafficKinds {
			l.run(kind.name, func(_ *testing.T, l *lane) {
				l.passTripAndProbe(
					func(path string) { kind.exchange(l, kind.request(l, path)) },
					func(path string) testkit.Response { return l.send(kind.request(l, path)).answer() })
			})
		}
	}
	spec := laneSpec{breaker: tripAtOnce, site: "encode gzip"}
	eachLane(t, spec, everyWire, httpHops, test)
	eachLane(t, spec, []wire{wireH1TLS}, []hop{hopTLS}, test)
	t.Run("every layer", func(t *testing.T) {
		spec.breaker += "; retry; bulkhead 10; total_timeout 1m"
		eachWire(t, spec, test)
	})
}

// passTripAndProbe takes one kind of traffic through a circuit's whole life.
// exchange uses a healthy upstream; try returns whatever answer comes.
func (l *lane) passTripAndProbe(exchange func(path string), try func(path string) testkit.Response) {
	l.t.Helper()
	fail := func(path string) {
		l.t.Helper()
		l.up.Handle(func(w http.ResponseWriter, r *http.Request) {
			io.Copy(io.Discard, r.Body)
			w.WriteHeader(http.StatusServiceUnavailable)
		})
		l.failOnce(path, func() { l.wantStatus(try(path), http.StatusServiceUnavailable) })
	}
	exchange("/")
	l.wantCircuit("/", "closed", 0)
	fail("/")
	l.wantCircuit("/", "open", 1)
	l.wantHits(0, func() { l.wantRefused(try("/")) })

	fail("/eager/")
	fail("/eager/")
	l.wantCircuit("/eager/", "half_open", 2)
	exchange("/eager/")
	l.wantCircuit("/eager/", "closed", 0)
}

func exchangePlain(l *lane, req *http.Request) {
	l.up.SetStatus(http.StatusCreated)
	req.URL.RawQuery = "header=Set-Cookie:a=1&header=Set-Cookie:b=2"
	f := l.send(req)
	major := map[wire]int{wireH1: 1, wireH1TLS: 1, wireH2: 2, wireH3: 3}[l.spec.wire]
	if got := f.stream(); got.ProtoMajor != major {
		l.t.Fatalf("the client spoke %s, want HTTP/%d", got.Proto, major)
	}
	resp := f.answer()
	l.wantStatus(resp, http.StatusCreated)
	if cookies := strings.Join(resp.Header.Values("Set-Cookie"), " "); resp.Body != "up" || cookies != "a=1 b=2" {
		l.t.Fatalf("got %s with cookies %q", resp, cookies)
	}
}

func exchangeEcho(l *lane, req *http.Request) {
	l.up.Handle(echoUpload)
	if resp := l.send(req).answer(); resp.Status != http.StatusOK || resp.Body != trafficText {
		l.t.Fatalf("got %s, want the upload back", resp)
	}
}

// exchangeEarlyHints holds the final answer back until the client has the hint.
func exchangeEarlyHints(l *lane, req *http.Request) {
	const link = "</app.css>; rel=preload"
	hinted, gotHint := context.WithCancel(req.Context())
	defer gotHint()
	l.up.Handle(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Link", link)
		w.WriteHeader(http.StatusEarlyHints)
		<-hinted.Done()
		w.WriteHeader(http.StatusAccepted)
	})
	trace := &httptrace.ClientTrace{Got1xxResponse: func(code int, header textproto.MIMEHeader) error {
		if code == http.StatusEarlyHints && header.Get("Link") == link {
			gotHint()
		}
		return nil
	}}
	l.wantStatus(l.send(req.WithContext(httptrace.WithClientTrace(req.Context(), trace))).answer(), http.StatusAccepted)
}

func exchangeTrailers(l *lane, req *http.Request) {
	l.up.Handle(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Trailer", "X-Announced")
		flushText(w, "body")
		w.Header().Set("X-Announced", "1")
		w.Header().Set(http.TrailerPrefix+"X-Surprise", "2")
	})
	f := l.send(req)
	resp, trailer := f.answer(), f.stream().Trailer
	if resp.Body != "body" || trailer.Get("X-Announced") != "1" || trailer.Get("X-Surprise") != "2" {
		l.t.Fatalf("got %s with trailers %v", resp, trailer)
	}
}

// exchangeEvents holds the last event back until the client has the first.
func exchangeEvents(l *lane, req *http.Request) {
	end := make(chan struct{})
	l.up.Handle(eventsUntil(end))
	f := l.send(req)
	events := l.decoded(f.stream())
	l.wantNext(events, firstEvent)
	close(end)
	l.wantNext(events, lastEvent)
	f.answer()
}

func exchangeEncoded(l *lane, req *http.Request) {
	l.up.Handle(func(w http.ResponseWriter, _ *http.Request) { io.WriteString(w, trafficText) })
	f := l.send(req)
	if got := f.stream().Header.Get("Content-Encoding"); got != "gzip" {
		l.t.Fatalf("Content-Encoding is %q, want gzip", got)
	}
	l.wantNext(l.decoded(f.stream()), trafficText)
	f.answer()
}

func (l *lane) decoded(resp *http.Response) io.Reader {
	l.t.Helper()
	if resp.Header.Get("Content-Encoding") != "gzip" {
		return resp.Body
	}
	reader, err := gzip.NewReader(resp.Body)
	l.check(err)
	return reader
}

func TestTrafficKeepsRequestTrailers(t *testing.T) {
	t.Parallel()
	eachLane(t, laneSpec{breaker: "retry"}, []wire{wireH1, wireH2}, httpHops, func(t *testing.T, l *lane) {
		l.up.Handle(func(w http.ResponseWriter, r *http.Request) {
			io.Copy(io.Discard, r.Body)
			if l.up.Hits() == 2 {
				w.WriteHeader(http.StatusServiceUnavailable)
			}
			io.WriteString(w, r.Trailer.Get("X-Checksum"))
		})
		for _, attempt := range []string{"first", "second"} {
			req := l.request(http.MethodPut, "/", strings.NewReader(trafficText))
			req.ContentLength, req.Trailer = -1, http.Header{"X-Checksum": {"abc"}}
			if resp := l.send(req).answer(); resp.Status != http.StatusOK || resp.Body != "abc" {
				t.Errorf("%s attempt: got %s, want the trailer back", attempt, resp)
			}
		}
	})
}

func TestTrafficRefusalAsksForNoUpload(t *testing.T) {
	t.Parallel()
	l := startLane(t, laneSpec{breaker: tripAtOnce})
	l.get("/?status=503")
	conn, _ := l.raw("POST / HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 1000000\r\n\r\n")
	l.wantNext(conn, "HTTP/1.1 503")
}

func TestTrafficOfAGibibyteInFlatMemory(t *testing.T) {
	const size, boundMiB = 1 << 30, 200
	for name, options := range map[string]string{"defaults": "", "every layer": "retry; bulkhead 10; total_timeout 1h"} {
		t.Run(name, func(t *testing.T) {
			l := startLane(t, laneSpec{breaker: options})
			l.up.Handle(func(w http.ResponseWriter, r *http.Request) {
				received, _ := io.Copy(io.Discard, r.Body)
				_, _ = io.CopyN(w, filler{}, received)
			})
			ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
			defer cancel()
			f := l.send(l.request(http.MethodPut, "/", io.LimitReader(filler{}, size)).WithContext(ctx))
			if got, err := io.Copy(io.Discard, f.stream().Body); got != size || err != nil {
				t.Fatalf("got %d bytes back (%v), want %d", got, err, size)
			}
			f.answer()
			l.wantCircuit("/", "closed", 0)
			if _, peak := l.memory(); peak > boundMiB {
				t.Errorf("Caddy's heap reached %d MiB, want under %d", peak, boundMiB)
			}
		})
	}
}
