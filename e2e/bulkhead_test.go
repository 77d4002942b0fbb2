package e2e

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddybreaker/caddy-breaker/internal/testkit"
)

func (l *lane) wantFull(path string, headers ...string) testkit.Response {
	l.t.Helper()
	resp := l.get(path, headers...)
	if !bulkheadFull(resp) {
		l.t.Fatalf("got %s (Proxy-Status %q), want the bulkhead's refusal", resp, resp.Header.Get("Proxy-Status"))
	}
	return resp
}

// wantSlots checks that exactly n more requests fit.
func (l *lane) wantSlots(n int) {
	l.t.Helper()
	l.up.SetStatus(http.StatusOK)
	for range n {
		f, hold := l.hold("/")
		defer func() {
			hold.Release()
			l.wantStatus(f.answer(), http.StatusOK)
		}()
	}
	l.wantFull("/")
}

// enqueue sends a GET and waits until it is the nth request in the bulkhead or its queue.
func (l *lane) enqueue(path string, nth int) *flight {
	l.t.Helper()
	f := l.begin(path)
	testkit.Eventually(l.t, fmt.Sprint(nth, " requests in the bulkhead"), func() bool {
		var inside float64
		for name, value := range scrapeSeries(l.t, l.Caddy) {
			if strings.HasPrefix(name, "bulkhead_in_flight") || strings.HasPrefix(name, "bulkhead_queued") {
				inside += value
			}
		}
		return int(inside) == nth
	})
	return f
}

func TestBulkheadRefusalIsNoFailure(t *testing.T) {
	t.Parallel()
	l := startLane(t, laneSpec{breaker: tripAtOnce + "; bulkhead 1; retry"})
	l.hold("/")
	header := l.wantFull("/").Header
	if header.Get("Retry-After") == "" || header.Get("Cache-Control") != "no-store" || header.Get("Content-Type") != "application/problem+json" {
		t.Errorf("the refusal has the headers %v", header)
	}
	l.wantCircuit("/", "closed", 0)
}

func TestBulkheadLimitsEachCircuit(t *testing.T) {
	t.Parallel()
	l := startLane(t, laneSpec{breaker: "key header X-Tenant; bulkhead 2"})
	l.hold("/", "X-Tenant: a")
	l.hold("/", "X-Tenant: a")
	l.wantFull("/", "X-Tenant: a")
	l.wantStatus(l.get("/", "X-Tenant: b"), http.StatusOK)
	l.wantStatus(l.get("/eager/", "X-Tenant: a"), http.StatusOK)
	l.wantSlots(2)
}

func TestBulkheadHoldsItsLimitUnderLoad(t *testing.T) {
	t.Parallel()
	l := startLane(t, laneSpec{breaker: "bulkhead 3 {; queue 50 1m; }"})
	var busy atomic.Int64
	l.up.Handle(func(http.ResponseWriter, *http.Request) {
		defer busy.Add(-1)
		if got := busy.Add(1); got > 3 {
			t.Errorf("%d requests at once, want at most 3", got)
		}
		time.Sleep(time.Millisecond)
	})
	if got := l.load("/", 40, 600); got.ok != 600 {
		t.Errorf("of 600 requests: %+v, want all served", got)
	}
}

func TestBulkheadQueueIsFirstComeAndBounded(t *testing.T) {
	t.Parallel()
	l := startLane(t, laneSpec{breaker: "bulkhead 1 {; queue 4 1h; }"})
	seen := l.script(replyGood)
	first, hold := l.hold("/0")
	flights := []*flight{first}
	for i := 1; i <= 4; i++ {
		flights = append(flights, l.enqueue(fmt.Sprint("/", i), i+1))
	}
	l.wantFull("/5")
	hold.Release()
	for _, f := range flights {
		l.wantStatus(f.answer(), http.StatusOK)
	}
	var order []string
	for _, attempt := range seen() {
		order = append(order, attempt.target)
	}
	if !slices.IsSorted(order) || len(order) != 5 {
		t.Errorf("the upstream got %q", order)
	}
}

func TestBulkheadQueueWaitsForMaxWait(t *testing.T) {
	t.Parallel()
	for queue, maxWait := range map[string]time.Duration{"queue 1": time.Second, "queue 1 200ms": 200 * time.Millisecond} {
		t.Run(queue, func(t *testing.T) {
			t.Parallel()
			l := startLane(t, laneSpec{breaker: tripAtOnce + "; bulkhead 1 {; " + queue + "; }"})
			l.hold("/")
			for range 2 { // the second finds the first one's place free
				start := time.Now()
				l.wantFull("/")
				if took := time.Since(start); took < maxWait {
					t.Errorf("refused after %s, want %s", took, maxWait)
				}
			}
			l.wantCircuit("/", "closed", 0)
		})
	}
}

func TestBulkheadQueueTimeIsNotTheUpstreams(t *testing.T) {
	t.Parallel()
	l := startLane(t, laneSpec{breaker: tripAtOnce + "; slow 1s; timeout 1s; bulkhead 1 {; queue 2 1h; }"})
	end := make(chan struct{})
	l.script(eventsUntil(end), replyGood)
	l.begin("/").stream()
	leaving, staying := l.enqueue("/", 2), l.enqueue("/", 3)
	time.Sleep(1200 * time.Millisecond)
	leaving.leave()
	close(end)
	l.wantStatus(staying.answer(), http.StatusOK)
	l.wantCircuit("/", "closed", 0)
}

func TestBulkheadQueueForgetsClientsThatLeave(t *testing.T) {
	t.Parallel()
	eachWire(t, laneSpec{breaker: "bulkhead 1 {; queue 1 1h; }"}, func(_ *testing.T, l *lane) {
		l.wantHits(2, func() {
			_, hold := l.hold("/")
			for range 3 {
				l.enqueue("/", 2).leave()
				l.awaitInside(1)
			}
			last := l.enqueue("/", 2)
			hold.Release()
			l.wantStatus(last.answer(), http.StatusOK)
		})
	})
}

func TestBulkheadQueueIsSkippedByAnOpenCircuit(t *testing.T) {
	t.Parallel()
	l := startLane(t, laneSpec{breaker: tripAtOnce + "; bulkhead 2 {; queue 5 1h; }"})
	l.hold("/")
	failing, hold := l.hold("/?status=503")
	queued := l.enqueue("/", 3)
	l.wantHits(0, func() {
		hold.Release()
		failing.answer()
		l.wantRefused(queued.answer())
	})

	l.reload(tripAtOnce + "; bulkhead 1 {; queue 5 1h; }") // full again
	l.wantRefused(l.get("/"))
}

func TestBulkheadCountsAcrossReloads(t *testing.T) {
	t.Parallel()
	l := startLane(t, laneSpec{breaker: "bulkhead 2"})
	old, hold := l.hold("/")
	l.reload("bulkhead 2")
	l.wantSlots(1)
	l.reload("bulkhead 3")
	l.wantSlots(2)
	l.reload("bulkhead 1")
	l.wantSlots(0)
	if err := l.Reload(l.config() + "\n:$port2 {\ncircuit_breaker {\nthreshold 0\n}\n}"); err == nil {
		t.Fatal("a bad config loaded")
	}
	l.Reset(`{"all":true}`)
	l.wantSlots(0)
	hold.Release()
	l.wantStatus(old.answer(), http.StatusOK)
	l.wantSlots(1)
}

func TestBulkheadQueueSurvivesAReload(t *testing.T) {
	t.Parallel()
	l := startLane(t, laneSpec{breaker: "bulkhead 1 {; queue 1 1h; }"})
	_, hold := l.hold("/")
	queued := l.enqueue("/", 2)
	l.reload(l.spec.breaker)
	l.wantFull("/")
	hold.Release()
	l.wantStatus(queued.answer(), http.StatusOK)
}

func TestBulkheadGetsItsSlotBack(t *testing.T) {
	t.Parallel()
	spec := laneSpec{breaker: neverTrip + "; bulkhead 1", options: extendedConnect}
	eachWire(t, spec, func(_ *testing.T, l *lane) {
		for name, use := range map[string]func(*lane){
			"an abort mid-body": func(l *lane) {
				l.up.Handle(breakOff)
				l.begin("/").wantBroken()
			},
			"a connection error": func(l *lane) {
				l.up.Handle(dropRequest)
				l.wantStatus(l.get("/"), http.StatusBadGateway)
			},
			"a timeout": func(l *lane) {
				l.reload(spec.breaker + "; timeout 100ms")
				l.up.Handle(testkit.Hang)
				l.wantStatus(l.get("/"), http.StatusGatewayTimeout)
				l.reload(spec.breaker)
			},
			"a client that leaves its upload": func(l *lane) {
				f, _ := l.upload(http.MethodPost, "/")
				f.leave()
			},
			"a stream, at its end": func(l *lane) {
				l.up.Handle(eventsUntil(nil))
				f := l.begin("/")
				f.stream()
				l.wantFull("/")
				f.leave()
			},
			"an upgrade, at once and only once": func(l *lane) {
				socket := l.openSocket("/")
				l.wantSlots(1)
				socket.close()
			},
		} {
			l.run(name, func(_ *testing.T, l *lane) {
				use(l)
				l.wantSlots(1)
			})
		}
	})
}

func TestBulkheadSlotCoversRetries(t *testing.T) {
	t.Parallel()
	l := startLane(t, laneSpec{breaker: "bulkhead 1; retry {; backoff 1ms 1h; }"})
	l.script(busyFor("600"))
	waiting := l.arrive(l.request(http.MethodGet, "/", nil))
	time.Sleep(100 * time.Millisecond) // for the wait to begin
	l.wantFull("/")
	waiting.leave()
	l.wantSlots(1)
}

func TestBulkheadRefusalDoesNotKeepTheProbe(t *testing.T) {
	t.Parallel()
	l := startLane(t, laneSpec{breaker: tripAtOnce + "; bulkhead 2"})
	old, hold := l.hold("/eager/")
	l.halfOpen()
	l.reload(tripAtOnce + "; bulkhead 1")
	l.wantFull("/eager/")
	hold.Release()
	old.answer()
	l.wantStatus(l.get("/eager/"), http.StatusOK)
	l.wantCircuit("/eager/", "closed", 0)
}

func TestBulkheadContainsAFloodOnAHungUpstream(t *testing.T) {
	t.Parallel()
	const limit, queue, clients = 5, 5, 50
	checkout := testkit.NewUpstream(t, "checkout")
	l := startLane(t, laneSpec{
		breaker: fmt.Sprintf("bulkhead %d {; queue %d 1h; }", limit, queue),
		site:    "reverse_proxy /checkout $checkout",
		options: []testkit.Option{checkout},
	})
	l.up.Handle(testkit.Hang)
	for i := range limit + queue {
		l.enqueue("/reports", i+1)
	}
	before := l.goroutines()
	if got := l.load("/reports", clients, 500); got.full != 500 || l.up.Hits() != limit {
		t.Errorf("of 500 requests: %+v, and %d at the upstream", got, l.up.Hits())
	}
	l.wantStatus(l.get("/checkout"), http.StatusOK)
	l.client.CloseIdleConnections()
	testkit.Eventually(t, "the flood's goroutines to end", func() bool { return l.goroutines() < before+20 })
}

func TestBulkheadAutoLeavesAnIdleUpstreamAlone(t *testing.T) {
	t.Parallel()
	l := startLane(t, laneSpec{breaker: "bulkhead auto"})
	if got := l.load("/?delay=50ms", 10, 300); got.ok != 300 {
		t.Errorf("of 300 requests: %+v, want all served", got)
	}
}

func TestBulkheadUnderShadowNeitherRefusesNorQueues(t *testing.T) {
	t.Parallel()
	l := startLane(t, laneSpec{breaker: "shadow; bulkhead 1 {; queue 1 1h; }"})
	for range 3 {
		l.hold("/")
	}
	l.wantStatus(l.get("/"), http.StatusOK)
	if got := l.circuitFor("/"); got.Refused == 0 {
		t.Errorf("the listing shows %+v, want the would-be refusals counted", got)
	}
}
