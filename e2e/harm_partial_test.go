package e2e

import (
	"fmt"
	"net/http"
	"testing"

	"github.com/caddybreaker/caddy-breaker/internal/testkit"
)

func TestHarmOfOneDeadReplicaIsNotMadeWorse(t *testing.T) {
	t.Parallel()
	for clients, total := range map[int]int{1: 120, 20: 600, 200: 1500} {
		t.Run(fmt.Sprint(clients, " clients"), func(t *testing.T) {
			t.Parallel()
			second, dead := testkit.NewUpstream(t, "second"), testkit.NewUpstream(t, "dead")
			dead.Stop()
			l := startLane(t, laneSpec{
				breaker: "cooldown 1h",
				proxy:   "to $second $dead; lb_policy round_robin",
				options: []testkit.Option{second, dead},
			})
			if got := l.load("/?delay=50ms", clients, total); got.refused*100 >= total || got.ok > total*7/10 {
				t.Fatalf("of %d requests: %+v, want a third failed and under 1%% refused", total, got)
			}

			l.up.Stop()
			second.Stop()
			l.load("/", clients, 2*clients+25)
			l.wantRefused(l.get("/"))
		})
	}
}

func TestHarmOfOneBrokenPageStaysOnThatPage(t *testing.T) {
	t.Parallel()
	for _, clients := range []int{1, 20} {
		t.Run(fmt.Sprint(clients, " clients"), func(t *testing.T) {
			t.Parallel()
			l := startLane(t, laneSpec{breaker: "cooldown 1h"})
			for range 3 {
				l.load("/broken?status=500", clients, 100)
				l.wantStatus(l.get("/fine"), http.StatusOK)
			}
			l.wantRefused(l.get("/broken"))
			l.WaitState("key=GET+/broken", "open")
			l.wantStatus(l.call(http.MethodPost, "/broken", ""), http.StatusOK)
			l.wantCircuit("/", "closed", 0)
		})
	}
}

func TestHarmOfABrokenPageEndsWhenItRecovers(t *testing.T) {
	t.Parallel()
	l := startLane(t, laneSpec{})
	l.load("/eager/broken?status=500", 1, 5)
	l.WaitState("key=GET+/eager/broken", "half_open")
	l.wantStatus(l.get("/eager/broken"), http.StatusOK)
	if left := l.Circuits("state=half_open"); len(left) > 0 {
		t.Errorf("still half-open: %+v", left)
	}
}

func TestHarmOfEveryPageBrokenIsAnOutage(t *testing.T) {
	t.Parallel()
	l := startLane(t, laneSpec{breaker: "cooldown 1h"})
	for _, page := range []string{"/a", "/b", "/a", "/c", "/a"} {
		l.wantStatus(l.get(page+"?status=500"), http.StatusInternalServerError)
	}
	l.wantRefused(l.get("/fine"))
}
