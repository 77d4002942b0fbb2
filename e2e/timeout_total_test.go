package e2e

import (
	"context"
	"net/http"
	"testing"
	"time"

	"github.com/caddybreaker/caddy-breaker/internal/testkit"
)

func TestTotalTimeoutCapsEveryPhase(t *testing.T) {
	t.Parallel()
	const limit = 500 * time.Millisecond
	spec := laneSpec{breaker: countToThree + "; timeout off; total_timeout " + limit.String()}
	eachLane(t, spec, everyWire, everyHop, func(_ *testing.T, l *lane) {
		l.run("headers", func(_ *testing.T, l *lane) {
			l.up.Handle(testkit.Hang)
			l.wantTimeout(limit, func() testkit.Response { return l.get("/") })
			l.wantCircuit("/", "closed", 1)
		})
		l.run("a body that never ends", func(_ *testing.T, l *lane) {
			l.up.Handle(eventsUntil(nil))
			f := l.begin("/")
			f.awaitEnd()
			f.wantBroken()
		})
		l.run("a stalled upload", func(_ *testing.T, l *lane) {
			l.up.Handle(echoUpload)
			stallUpload(l, "/")
			l.wantCircuit("/", "closed", 0)
		})
	})
}

// The limit leaves time to fill every buffer on the way to the client.
func TestTotalTimeoutEndsAStalledDownload(t *testing.T) {
	t.Parallel()
	spec := laneSpec{breaker: tripAtOnce + "; total_timeout 3s"}
	test := func(_ *testing.T, l *lane) {
		stallDownload(l, "/")
		l.wantCircuit("/", "closed", 0)
	}
	eachWire(t, spec, test)
	eachLane(t, spec, []wire{wireH1}, []hop{hopFastCGI}, test)
}

func TestTotalTimeoutEndsAWebSocket(t *testing.T) {
	t.Parallel()
	const limit = 3 * time.Second
	spec := laneSpec{breaker: tripAtOnce + "; total_timeout " + limit.String(), options: extendedConnect}
	eachWire(t, spec, func(t *testing.T, l *lane) {
		start := time.Now()
		socket := l.openSocket("/")
		ctx, cancel := context.WithTimeout(t.Context(), testkit.Patience)
		defer cancel()
		_, _, err := socket.conn.Read(ctx)
		if took := time.Since(start); err == nil || ctx.Err() != nil || took < limit {
			t.Fatalf("reading gave %v after %s, want the socket cut after %s", err, took, limit)
		}
		l.awaitEnd(socket.serial)
		l.wantCircuit("/", "closed", 0)
	})
}

// The upstream would be in time, had the client not used most of it up.
func TestTotalTimeoutSpentOnAnUploadIsNoFailure(t *testing.T) {
	t.Parallel()
	for name, rest := range map[string]http.HandlerFunc{"headers": testkit.Hang, "body": eventsUntil(nil)} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l := startLane(t, laneSpec{breaker: tripAtOnce + "; total_timeout 2s"})
			l.script(rest)
			f, body := l.upload(http.MethodPost, "/")
			time.Sleep(1600 * time.Millisecond)
			finishUpload(body)
			f.awaitEnd()
			l.wantCircuit("/", "closed", 0)
		})
	}
}

func TestTotalTimeoutLeavesNoDeadlineOnTheConnection(t *testing.T) {
	t.Parallel()
	l := startLane(t, laneSpec{breaker: "total_timeout 1500ms"})
	conn, _ := l.raw("PUT /?status=204 HTTP/1.1\r\nContent-Length: 1\r\n\r\na")
	time.Sleep(1700 * time.Millisecond)
	_, err := conn.Write([]byte("GET /?status=202 HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n"))
	l.check(err)
	l.wantAnswers(conn, http.StatusNoContent, http.StatusAccepted)
}

func TestTotalTimeoutCapsAttempts(t *testing.T) {
	t.Parallel()
	l := startLane(t, laneSpec{breaker: "timeout 500ms; total_timeout 3s; retry 100 {; backoff 1ms 1ms; budget off; }"})
	l.up.Handle(testkit.Hang)
	l.wantStatus(l.get("/"), http.StatusGatewayTimeout)
	if got := l.up.Hits(); got < 2 || got > 7 {
		t.Errorf("the upstream got %d attempts of 500ms in 3s", got)
	}
}

func TestTotalTimeoutCapsWaits(t *testing.T) {
	t.Parallel()
	l := startLane(t, laneSpec{breaker: "total_timeout 1s; retry {; backoff 1000h 1000h; }"})
	l.wantAttempts(1, http.StatusServiceUnavailable, http.MethodPut, "/?status=503")
}

func TestTotalTimeoutCapsTheQueue(t *testing.T) {
	t.Parallel()
	const queue = "; bulkhead 1 {; queue 1 1h; }"
	l := startLane(t, laneSpec{breaker: tripAtOnce + queue})
	l.hold("/")
	l.reload(tripAtOnce + queue + "; total_timeout 300ms")
	l.wantHits(0, func() {
		if resp := l.get("/"); resp.Status != http.StatusGatewayTimeout && !bulkheadFull(resp) {
			t.Errorf("got %s, want a timeout or the bulkhead's refusal", resp)
		}
	})
	l.wantCircuit("/", "closed", 0)
}

func TestTotalTimeoutCapsLBTryDuration(t *testing.T) {
	t.Parallel()
	l := startLane(t, laneSpec{breaker: "total_timeout 300ms", proxy: "lb_try_duration 1h; fail_duration 1h"})
	l.up.Stop()
	l.wantStatus(l.get("/"), http.StatusGatewayTimeout)
}

func TestTotalTimeoutUnderShadowCutsNothing(t *testing.T) {
	t.Parallel()
	eachHop(t, laneSpec{breaker: "shadow; total_timeout 100ms"}, func(_ *testing.T, l *lane) {
		l.wantStatus(l.get("/?delay=300ms"), http.StatusOK)
		l.slowStream(300 * time.Millisecond)
		l.slowUpload(300 * time.Millisecond)
	})
}
