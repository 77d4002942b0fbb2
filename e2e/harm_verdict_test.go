package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/caddybreaker/caddy-breaker/internal/testkit"
)

// countToThree leaves room for wantVerdict to tell the three verdicts apart.
const countToThree = "threshold 3; cooldown 1h"

// A laneVerdict is what a request leaves of one earlier failure.
type laneVerdict int

const (
	verdictSuccess laneVerdict = iota
	verdictNone
	verdictFailure
)

// wantVerdict checks the verdict on the request that send makes.
func (l *lane) wantVerdict(want laneVerdict, send func()) {
	l.t.Helper()
	l.get("/?status=503")
	l.wantCircuit("/", "closed", 1)
	if want == verdictFailure {
		l.failOnce("/", send)
	} else {
		send()
	}
	l.wantCircuit("/", "closed", int(want))
}

func TestVerdictByStatus(t *testing.T) {
	t.Parallel()
	for option, verdicts := range map[string]map[laneVerdict][]int{
		"": {
			verdictSuccess: {200, 204, 304, 400, 401, 404, 408, 429, 499, 501, 505},
			verdictFailure: {500, 502, 503, 504, 507, 599},
		},
		"failure_status 503 4xx": {verdictSuccess: {200, 500, 502}, verdictFailure: {404, 429, 499, 503}},
		"failure_status 5xx":     {verdictFailure: {501, 505}},
	} {
		t.Run(option, func(t *testing.T) {
			t.Parallel()
			l := startLane(t, laneSpec{breaker: countToThree + "; " + option})
			for want, statuses := range verdicts {
				for _, status := range statuses {
					l.run(fmt.Sprint(status), func(_ *testing.T, l *lane) {
						l.wantVerdict(want, func() { l.wantStatus(l.get(fmt.Sprint("/?status=", status)), status) })
					})
				}
			}
		})
	}
}

func TestVerdictOnABrokenUpstream(t *testing.T) {
	t.Parallel()
	eachLane(t, laneSpec{breaker: countToThree + "; failure_status 503"}, everyWire, httpHops, func(_ *testing.T, l *lane) {
		unanswered := map[string]http.HandlerFunc{"drops the request": dropRequest}
		cut := map[string]http.HandlerFunc{"breaks off mid-body": breakOff}
		if l.spec.hop == hopH1 {
			unanswered["resets the connection"] = answerRaw("")
			unanswered["speaks no HTTP"] = answerRaw("SSH-2.0\r\n\r\n")
			unanswered["dies after a 103"] = answerRaw("HTTP/1.1 103 Early Hints\r\n\r\n")
			cut["sends less than its Content-Length"] = answerRaw("HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf")
		}
		for name, handler := range unanswered {
			l.run(name, func(_ *testing.T, l *lane) {
				l.wantVerdict(verdictFailure, func() {
					l.up.Handle(handler)
					l.wantStatus(l.call(http.MethodPost, "/", "order"), http.StatusBadGateway)
				})
			})
		}
		for name, handler := range cut {
			l.run(name, func(_ *testing.T, l *lane) {
				l.wantVerdict(verdictFailure, func() {
					l.up.Handle(handler)
					l.begin("/").wantBroken()
				})
			})
		}
		l.run("refuses the connection", func(t *testing.T, l *lane) {
			l.up.Stop()
			l.wantStatus(l.get("/"), http.StatusBadGateway)
			l.wantStatus(l.call(http.MethodPost, "/", trafficText), http.StatusBadGateway)
			l.wantCircuit("/", "closed", 2)
			if got := l.circuitFor("/").LastFailure; got != "connection refused" {
				t.Errorf("the last failure is %q, want connection refused", got)
			}
		})
	})
}

func TestVerdictWithNoUpstreamAvailable(t *testing.T) {
	t.Parallel()
	l := startLane(t, laneSpec{breaker: countToThree, proxy: "fail_duration 1h; unhealthy_status 503"})
	l.wantVerdict(verdictFailure, func() {
		l.wantHits(0, func() { l.wantStatus(l.get("/"), http.StatusServiceUnavailable) })
	})
}

func TestVerdictOnTheProxysOwnTimeout(t *testing.T) {
	t.Parallel()
	l := startLane(t, laneSpec{breaker: tripAtOnce, proxy: "transport http {; response_header_timeout 100ms; }"})
	l.up.Handle(testkit.Hang)
	l.wantStatus(l.get("/"), http.StatusGatewayTimeout)
	l.wantCircuit("/", "open", 1)
}

func TestVerdictOnSlowHeaders(t *testing.T) {
	t.Parallel()
	const pause = 1200 * time.Millisecond
	l := startLane(t, laneSpec{breaker: countToThree + "; slow 1s"})
	l.run("late headers fail but are delivered", func(_ *testing.T, l *lane) {
		l.wantVerdict(verdictFailure, func() { l.wantStatus(l.get("/?delay="+pause.String()), http.StatusOK) })
	})
	l.run("a slow body is fine", func(_ *testing.T, l *lane) {
		l.wantVerdict(verdictSuccess, func() { l.slowStream(pause) })
	})
	l.run("a slow upload is fine", func(_ *testing.T, l *lane) {
		l.wantVerdict(verdictSuccess, func() { l.slowUpload(pause) })
	})
}

// slowStream checks that an answer with a pause in its body arrives whole.
func (l *lane) slowStream(pause time.Duration) {
	l.t.Helper()
	end := make(chan struct{})
	l.up.Handle(eventsUntil(end))
	f := l.begin("/")
	l.wantNext(f.stream().Body, firstEvent)
	time.Sleep(pause)
	close(end)
	if resp := f.answer(); resp.Body != lastEvent {
		l.t.Fatalf("the stream ended with %s, want its last event", resp)
	}
}

// slowUpload checks that a request with a pause in its body arrives whole.
func (l *lane) slowUpload(pause time.Duration) {
	l.t.Helper()
	l.up.Handle(echoUpload)
	f, body := l.upload(http.MethodPost, "/")
	time.Sleep(pause)
	finishUpload(body)
	if resp := f.answer(); resp.Status != http.StatusOK || !strings.HasSuffix(resp.Body, uploadEnd) {
		l.t.Fatalf("got %s, want the upload back", resp)
	}
}

func TestVerdictOnARefusal(t *testing.T) {
	t.Parallel()
	l := startLane(t, laneSpec{breaker: tripAtOnce})
	l.get("/?status=503")
	before := l.circuitFor("/")
	time.Sleep(time.Second)
	l.wantRefused(l.get("/"))
	if after := l.circuitFor("/"); after.Failures != 1 || after.NextProbeAt.Sub(before.NextProbeAt).Abs() > time.Second/2 {
		t.Errorf("a refusal changed the circuit from %+v to %+v", before, after)
	}
}

func TestVerdictWhenAClientGivesUpOnAHungUpstream(t *testing.T) {
	t.Parallel()
	const wait = 700 * time.Millisecond
	for name, test := range map[string]struct {
		breaker, proxy string
		meanwhile      func(*lane)
		failures       int
	}{
		"after slow":                  {breaker: "slow 200ms", failures: 1},
		"before slow":                 {breaker: "slow 20s; timeout 5s"},
		"after a tenth of timeout":    {breaker: "timeout 5s", failures: 1},
		"before a tenth of timeout":   {breaker: "timeout 5m"},
		"within lb_try_duration":      {breaker: "slow 200ms", proxy: "lb_try_duration 20s"},
		"after lb_try_duration":       {breaker: "slow 200ms", proxy: "lb_try_duration 300ms", failures: 1},
		"while another one succeeded": {breaker: "timeout 5s", meanwhile: func(l *lane) { l.get("/") }},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l := startLane(t, laneSpec{breaker: countToThree + "; " + test.breaker, proxy: test.proxy})
			f, _ := l.hold("/")
			if test.meanwhile != nil {
				test.meanwhile(l)
			}
			time.Sleep(wait)
			f.leave()
			l.wantCircuit("/", "closed", test.failures)
		})
	}
	eachLane(t, laneSpec{breaker: countToThree + "; slow 200ms"}, everyWire, everyHop, func(_ *testing.T, l *lane) {
		l.up.Handle(testkit.Hang)
		uploading, _ := l.upload(http.MethodPost, "/")
		waiting := l.arrive(l.request(http.MethodPost, "/", strings.NewReader("order")))
		time.Sleep(wait)
		uploading.leave()
		l.wantCircuit("/", "closed", 0)
		waiting.leave()
		l.wantCircuit("/", "closed", 1)
	})
}
