package e2e

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/caddybreaker/caddy-breaker/internal/api"
	"github.com/caddybreaker/caddy-breaker/internal/testkit"
)

// startRamp returns a lane whose /eager/ circuit has just passed its probe.
func startRamp(t *testing.T, options string) *lane {
	t.Helper()
	l := startLane(t, laneSpec{breaker: tripAtOnce + "; " + options})
	l.halfOpen()
	l.wantStatus(l.get("/eager/"), http.StatusOK)
	return l
}

func (l *lane) wantAllAdmitted(path string) {
	l.t.Helper()
	if got := l.load(path, 4, 100); got.ok != 100 {
		l.t.Fatalf("of 100 requests: %+v, want all served", got)
	}
}

func TestRampStartsLowWithTheCircuitClosed(t *testing.T) {
	t.Parallel()
	l := startRamp(t, "ramp 1h")
	hits := l.up.Hits()
	got := l.load("/eager/", 4, 400)
	if got.refused < 200 || got.ok+got.refused != 400 || l.up.Hits()-hits != got.ok {
		t.Errorf("of 400 requests: %+v, and %d at the upstream, want most refused", got, l.up.Hits()-hits)
	}
	l.wantCircuit("/eager/", "closed", 0)
	l.wantAllAdmitted("/") // never opened, so never ramps
}

func TestRampRisesToEverything(t *testing.T) {
	t.Parallel()
	const ramp = 3 * time.Second
	l := startRamp(t, "ramp "+ramp.String())
	start := time.Now()
	var admitted, sent [2]int
	for age := time.Since(start); age < ramp; age = time.Since(start) {
		half := 2 * age / ramp
		admitted[half] += l.load("/eager/", 1, 5).ok
		sent[half] += 5
		time.Sleep(10 * time.Millisecond)
	}
	if admitted[0] == 0 || admitted[0]*sent[1] >= admitted[1]*sent[0] {
		t.Errorf("the two halves admitted %v of %v, want a rising share", admitted, sent)
	}
	if row := l.circuitFor("/eager/"); !row.RampEndsAt.IsZero() || row.Cause != "" {
		t.Errorf("after the ramp the listing shows %+v", row)
	}
	l.wantAllAdmitted("/eager/")
}

func TestRampReopensOnFailures(t *testing.T) {
	t.Parallel()
	l := startRamp(t, "ramp 10s")
	testkit.Eventually(t, "a request to be admitted", func() bool { return !l.get("/eager/?status=503").Refused() })
	l.wantCircuit("/eager/", "half_open", 1)
}

func TestRampSurvivesAReloadAndEndsAtAReset(t *testing.T) {
	t.Parallel()
	l := startRamp(t, "ramp 1h")
	l.reload(l.spec.breaker)
	if got := l.load("/eager/", 4, 100); got.refused < 50 {
		t.Errorf("of 100 requests after a reload: %+v, want most refused", got)
	}
	if row := l.circuitFor("/eager/"); time.Until(row.RampEndsAt).Round(10*time.Minute) != time.Hour || !strings.Contains(row.Cause, "ramping") {
		t.Errorf("the listing shows %+v, want the ramp", row)
	}
	if done := operate[api.ResetAnswer](t, l.Caddy, "reset", `{"all":true}`); done.Reset != 1 {
		t.Errorf("the reset counts %d circuits, want the one that ramps", done.Reset)
	}
	l.wantAllAdmitted("/eager/")
}

func TestRampUnderShadowRefusesNothing(t *testing.T) {
	t.Parallel()
	l := startRamp(t, "shadow; ramp 1h")
	l.wantAllAdmitted("/eager/")
	if got := l.circuitFor("/eager/"); got.Refused < 50 {
		t.Errorf("the listing shows %+v, want the would-be refusals counted", got)
	}
}
