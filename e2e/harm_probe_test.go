package e2e

import (
	"net/http"
	"testing"
	"time"

	"github.com/caddybreaker/caddy-breaker/internal/testkit"
)

// awaitProbeSlot knocks until a request is admitted, which must then succeed.
func (l *lane) awaitProbeSlot() {
	l.t.Helper()
	var resp testkit.Response
	testkit.Eventually(l.t, "the probe's slot", func() bool {
		resp = l.get("/eager/")
		return !resp.Refused()
	})
	l.wantStatus(resp, http.StatusOK)
	l.wantCircuit("/eager/", "closed", 0)
}

func TestProbeUnderRealTraffic(t *testing.T) {
	t.Parallel()
	eachWire(t, laneSpec{breaker: tripAtOnce}, func(_ *testing.T, l *lane) {
		l.run("waiting for headers keeps the slot", func(_ *testing.T, l *lane) {
			l.halfOpen()
			probe, hold := l.hold("/eager/")
			time.Sleep(1200 * time.Millisecond) // an upload would have lost it by now
			l.wantRefused(l.get("/eager/"))
			hold.Release()
			l.wantStatus(probe.answer(), http.StatusOK)
			l.wantCircuit("/eager/", "closed", 0)
		})
		l.run("a stream succeeds before it ends", func(_ *testing.T, l *lane) {
			l.halfOpen()
			end := make(chan struct{})
			l.up.Handle(eventsUntil(end))
			probe := l.begin("/eager/")
			l.wantNext(probe.stream().Body, firstEvent)
			l.awaitState("/eager/", "closed")
			close(end)
			l.wantNext(probe.stream().Body, lastEvent)
		})
		l.run("a download that nobody reads succeeds", func(_ *testing.T, l *lane) {
			l.halfOpen()
			l.up.Handle(endlessDownload)
			probe := l.begin("/eager/")
			probe.stream()
			l.awaitState("/eager/", "closed")
			probe.leave()
		})
		l.run("good headers and a broken body fail", func(_ *testing.T, l *lane) {
			l.halfOpen()
			l.up.Handle(breakOff)
			l.failOnce("/eager/", func() { l.begin("/eager/").wantBroken() })
			l.wantCircuit("/eager/", "half_open", 2)
		})
		l.run("an error that nobody reads does not keep the slot", func(_ *testing.T, l *lane) {
			l.halfOpen()
			l.up.Handle(func(w http.ResponseWriter, r *http.Request) {
				w.WriteHeader(http.StatusServiceUnavailable)
				endlessDownload(w, r)
			})
			probe := l.begin("/eager/")
			probe.stream()
			l.up.SetStatus(http.StatusOK)
			l.awaitProbeSlot()
			probe.leave()
		})
		l.run("a stalled upload hands the slot on", func(_ *testing.T, l *lane) {
			l.halfOpen()
			l.up.Handle(echoUpload)
			probe, body := l.upload(http.MethodPost, "/eager/")
			l.awaitProbeSlot()
			finishUpload(body)
			l.wantStatus(probe.answer(), http.StatusOK)
		})
	})
}

func TestProbeThatHangsEndsAtTheTimeout(t *testing.T) {
	t.Parallel()
	eachHop(t, laneSpec{breaker: tripAtOnce + "; timeout 2s"}, func(_ *testing.T, l *lane) {
		l.halfOpen()
		probe, _ := l.hold("/eager/")
		l.wantStatus(probe.answer(), http.StatusGatewayTimeout)
		l.wantStatus(l.get("/eager/"), http.StatusOK)
		l.wantCircuit("/eager/", "closed", 0)
	})
}
