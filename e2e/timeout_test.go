package e2e

import (
	"net/http"
	"testing"
	"time"

	"github.com/caddybreaker/caddy-breaker/internal/testkit"
)

// wantTimeout checks for a 504 that comes no sooner than limit.
func (l *lane) wantTimeout(limit time.Duration, send func() testkit.Response) {
	l.t.Helper()
	start := time.Now()
	l.wantStatus(send(), http.StatusGatewayTimeout)
	if took := time.Since(start); took < limit {
		l.t.Fatalf("timed out after %s, want at least %s", took, limit)
	}
}

func TestTimeoutGives504AndFails(t *testing.T) {
	t.Parallel()
	eachLane(t, laneSpec{breaker: countToThree + "; timeout 200ms"}, everyWire, everyHop, func(t *testing.T, l *lane) {
		l.up.Handle(testkit.Hang)
		l.wantTimeout(200*time.Millisecond, func() testkit.Response { return l.get("/") })
		l.wantTimeout(200*time.Millisecond, func() testkit.Response { return l.call(http.MethodPost, "/", trafficText) })
		l.wantCircuit("/", "closed", 2)
		if got := l.circuitFor("/").LastFailure; got != "timeout" {
			t.Errorf("the last failure is %q, want timeout", got)
		}
	})
}

func TestTimeoutSparesStreamsAndUploads(t *testing.T) {
	t.Parallel()
	const pause = 2300 * time.Millisecond
	eachHop(t, laneSpec{breaker: tripAtOnce + "; timeout 2s"}, func(_ *testing.T, l *lane) {
		l.slowStream(pause)
		l.slowUpload(pause)
		l.wantCircuit("/", "closed", 0)
	})
	eachLane(t, laneSpec{breaker: "timeout 2s", options: extendedConnect}, []wire{wireH1TLS, wireH2}, []hop{hopH1}, func(_ *testing.T, l *lane) {
		socket := l.openSocket("/")
		l.slowUpload(pause)
		socket.wantEcho()
	})
}

func TestTimeoutResumesAfterASlowUpload(t *testing.T) {
	t.Parallel()
	eachHop(t, laneSpec{breaker: tripAtOnce + "; timeout 1500ms"}, func(_ *testing.T, l *lane) {
		l.up.Handle(testkit.Hang)
		f, body := l.upload(http.MethodPost, "/")
		time.Sleep(1700 * time.Millisecond)
		l.wantCircuit("/", "closed", 0)
		finishUpload(body)
		l.wantStatus(f.answer(), http.StatusGatewayTimeout)
		l.wantCircuit("/", "open", 1)
	})
}

// Here Caddy waits for the upstream, although the upload is not over.
func TestTimeoutCoversAnUpstreamThatReadsNothing(t *testing.T) {
	t.Parallel()
	eachHop(t, laneSpec{breaker: tripAtOnce + "; timeout 300ms"}, func(t *testing.T, l *lane) {
		l.up.Handle(func(http.ResponseWriter, *http.Request) { <-t.Context().Done() })
		req := l.request(http.MethodPost, "/", filler{})
		req.ContentLength = 1 << 30
		l.send(req).awaitEnd()
		l.wantCircuit("/", "open", 1)
	})
}

func TestTimeoutCoversAnUnansweredExpect(t *testing.T) {
	t.Parallel()
	l := startLane(t, laneSpec{breaker: tripAtOnce + "; timeout 300ms", proxy: "transport http {; expect_continue_timeout 1h; }"})
	l.up.HoldNext()
	l.wantStatus(l.call(http.MethodPost, "/", "order", "Expect: 100-continue"), http.StatusGatewayTimeout)
	l.wantCircuit("/", "open", 1)
}

func TestTimeoutRunsUntilTheFinalHeaders(t *testing.T) {
	t.Parallel()
	eachLane(t, laneSpec{breaker: "timeout 300ms"}, []wire{wireH1}, httpHops, func(_ *testing.T, l *lane) {
		l.up.Handle(func(w http.ResponseWriter, r *http.Request) {
			w.WriteHeader(http.StatusEarlyHints)
			testkit.Hang(w, r)
		})
		l.wantStatus(l.get("/"), http.StatusGatewayTimeout)
	})
}

func TestTimeoutCancelsTheUpstreamsRequest(t *testing.T) {
	t.Parallel()
	eachLane(t, laneSpec{breaker: "timeout 2s"}, []wire{wireH1}, httpHops, func(t *testing.T, l *lane) {
		canceled := make(chan struct{})
		l.up.Handle(func(w http.ResponseWriter, r *http.Request) {
			testkit.Hang(w, r)
			close(canceled)
		})
		l.wantStatus(l.get("/"), http.StatusGatewayTimeout)
		select {
		case <-canceled:
		case <-time.After(testkit.Patience):
			t.Error("the upstream is still working on the request")
		}
	})
}

func TestTimeoutEndsLBTryDuration(t *testing.T) {
	t.Parallel()
	spec := laneSpec{breaker: countToThree + "; timeout 2s", proxy: "lb_try_duration 1h; lb_try_interval 20ms"}
	t.Run("hung", func(t *testing.T) {
		t.Parallel()
		spec := spec
		spec.proxy += "; fail_duration 1h; max_fails 2"
		l := startLane(t, spec)
		l.up.HoldNext()
		l.wantHits(1, func() { l.wantStatus(l.get("/"), http.StatusGatewayTimeout) })
		l.wantStatus(l.get("/"), http.StatusOK) // no pile of passive-health strikes
	})
	for name, health := range map[string]string{"refusing": "", "marked unhealthy": "; fail_duration 1h"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			spec := spec
			spec.proxy += health
			l := startLane(t, spec)
			l.up.Stop()
			l.wantStatus(l.get("/"), http.StatusGatewayTimeout)
			l.wantCircuit("/", "closed", 1)
		})
	}
}

func TestTimeoutReachesHandleErrors(t *testing.T) {
	t.Parallel()
	l := startLane(t, laneSpec{breaker: "timeout 100ms", site: "handle_errors 504 {; respond late; }"})
	l.up.Handle(testkit.Hang)
	if resp := l.get("/"); resp.Status != http.StatusGatewayTimeout || resp.Body != "late" {
		t.Errorf("got %s, want the site's 504 page", resp)
	}
}

func TestTimeoutOff(t *testing.T) {
	t.Parallel()
	l := startLane(t, laneSpec{breaker: tripAtOnce + "; timeout 50ms; timeout off"})
	l.wantStatus(l.get("/?delay=300ms"), http.StatusOK)
	l.wantCircuit("/", "closed", 0)
}

func TestTimeoutUnderShadowOnlyCounts(t *testing.T) {
	t.Parallel()
	eachHop(t, laneSpec{breaker: tripAtOnce + "; shadow; timeout 50ms"}, func(_ *testing.T, l *lane) {
		l.wantStatus(l.get("/?delay=400ms"), http.StatusOK)
		l.wantCircuit("/", "open", 1)
		l.wantStatus(l.get("/?delay=100ms"), http.StatusOK)
	})
}
