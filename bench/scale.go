package main

import (
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/caddybreaker/caddy-breaker/bench/internal/report"
	"github.com/caddybreaker/caddy-breaker/bench/internal/rig"
	"github.com/caddybreaker/caddy-breaker/bench/internal/stats"
	"github.com/caddybreaker/caddy-breaker/bench/internal/wire"
)

func init() {
	benchmarks := []benchmark{
		{"routes", growth{"routes", 100, scaleRounds, manyRoutes}.run},
		{"keys", growth{"failing keys", 10_000, 2, failingKeys}.run}, // a round takes 20 s
		{"request-body", growth{"KiB in each request", 100, scaleRounds, largeRequests}.run},
		{"answer-body", growth{"KiB in each answer", 100, scaleRounds, largeAnswers}.run},
		{"connections", growth{"open connections", 200, scaleRounds, openConnections}.run},
	}
	for _, l := range layouts {
		benchmarks = append(benchmarks, benchmark{"load-" + l.name, l.loadTime})
	}
	register(suite{name: "scale", order: 40, benchmarks: append(benchmarks, benchmark{"requests", requestsAmongDirectives})})
}

const (
	capMiB      = 1024
	scaleRounds = 3
	bodyCount   = 200

	// allLayers are options with no limit that these loads reach, and no wait to sit through.
	allLayers = "retry {\nbackoff 1ms 1ms\n}\nbulkhead 10000\nstale\nidempotency\nfallback {\nrespond sorry 203\n}\n"
)

// A growth compares what a job costs at its usual size and at ten times that.
type growth struct {
	unit   string
	usual  int
	rounds int
	job    func(n int) job
}

// A job is all that one Caddy does in its life.
type job struct {
	sites    func(addr, upstream string) string
	upstream wire.Handler
	work     func(*wire.Client) error
}

// A cost is that of a whole process, its start included.
type cost struct{ millis, peakMiB float64 }

// run gives the job a new Caddy, on one core and under the memory cap.
func (j job) run(options rig.Options) (c cost, err error) {
	err = rig.With("scale", options, func(r *rig.Rig) error {
		r.Cap(capMiB)
		pinErr := r.Pin()
		upstream, upstreamErr := r.Upstream(j.upstream)
		addr, addrErr := rig.FreeAddr()
		if err := errors.Join(pinErr, upstreamErr, addrErr); err != nil {
			return err
		}
		caddy, err := r.Caddy(rig.NoLog, j.sites(addr, upstream), addr)
		if err != nil {
			return err
		}
		if err := j.work(r.Client(addr, patience)); err != nil {
			return fmt.Errorf("under a cap of %d MiB: %w", capMiB, err)
		}
		used, timeErr := caddy.CPUTime()
		peak, peakErr := caddy.PeakMiB()
		c = cost{used.Seconds() * 1000, peak}
		return errors.Join(timeErr, peakErr)
	})
	return c, err
}

// compare runs the jobs in rotating order, and returns their costs as [job][round].
func compare(options rig.Options, rounds int, jobs ...job) (millis, peakMiB [][]float64, err error) {
	millis, peakMiB = make([][]float64, len(jobs)), make([][]float64, len(jobs))
	for round := range min(rounds, options.Rounds) {
		for place := range jobs {
			i := (round + place) % len(jobs)
			c, err := jobs[i].run(options)
			if err != nil {
				return nil, nil, err
			}
			millis[i], peakMiB[i] = append(millis[i], c.millis), append(peakMiB[i], c.peakMiB)
		}
	}
	return millis, peakMiB, nil
}

func costRow(measure, peer, unit string, ours, peers []float64, target report.Target) report.Row {
	return report.Row{
		Measure: measure, Ratio: stats.Ratio(ours, peers), Target: target,
		Ours: fmt.Sprintf("%.0f %s", stats.Median(ours), unit), Peer: fmt.Sprintf("%s %.0f %s", peer, stats.Median(peers), unit),
	}
}

func (g growth) run(r *rig.Rig, table *report.Table) error {
	millis, peakMiB, err := compare(r.Options, g.rounds, g.job(10*g.usual), g.job(g.usual))
	if err != nil {
		return err
	}
	tenfold, usual := fmt.Sprintf("%d %s", 10*g.usual, g.unit), fmt.Sprintf("with %d:", g.usual)
	table.Add(costRow(tenfold+": time", usual, "ms", millis[0], millis[1], report.AtMost(10)))
	table.Add(costRow(tenfold+": peak memory", usual, "MiB", peakMiB[0], peakMiB[1], report.AtMost(10)))
	return nil
}

// layeredSite is one proxy with every layer, and further options.
func layeredSite(options string) func(addr, upstream string) string {
	return func(addr, upstream string) string {
		return siteBlock(addr, "circuit_breaker {\n"+allLayers+options+"}\n"+strings.ReplaceAll(bareProxy, "UPSTREAM", upstream))
	}
}

func siteBlock(addr, directives string) string {
	return "http://" + addr + " {\n" + directives + "\n}\n"
}

// sending is work that sends n requests, each of which must get status.
func sending(n, status int, request func(i int) []byte) func(*wire.Client) error {
	return func(client *wire.Client) error {
		return wire.Each(callers, n, func(i int) error { return client.Expect(status, request(i)) })
	}
}

// manyRoutes gets the same number of requests at either size, enough to use every route.
func manyRoutes(n int) job {
	j := inHandles.job(n, everyLayerOn)
	j.work = sending(routeCount, http.StatusOK, func(i int) []byte { return routeRequest(i % n) })
	return j
}

// failingKeys opens a circuit for each key. The fallback answers.
func failingKeys(n int) job {
	keys := tenants(n)
	return job{
		layeredSite("key header X-Tenant\nthreshold 1\ncooldown 1h\n"),
		wire.Always(wire.Response(http.StatusServiceUnavailable, 0)),
		sending(n, http.StatusNonAuthoritativeInfo, func(i int) []byte { return wire.Request("GET", "/", 0, "X-Tenant: "+keys[i]) }),
	}
}

// largeRequests have idempotency keys and fit in max_body, so each is read whole and kept.
func largeRequests(kib int) job {
	return job{layeredSite(""), smallAnswers, sending(bodyCount, http.StatusOK, func(i int) []byte {
		return wire.Request("POST", "/", kib<<10, "Idempotency-Key: "+strconv.Itoa(i))
	})}
}

// largeAnswers fit in max_body too, so each becomes a stale copy.
func largeAnswers(kib int) job {
	return job{layeredSite(""), wire.Always(wire.Response(http.StatusOK, kib<<10)), sending(bodyCount, http.StatusOK, routeRequest)}
}

// openConnections has an upstream that answers nobody until n requests wait there.
func openConnections(n int) job {
	var waiting atomic.Int64
	var allThere chan struct{}
	return job{
		layeredSite(""),
		func(path []byte) []byte {
			if waiting.Add(1) == int64(n) {
				close(allThere)
			}
			select {
			case <-allThere:
				return smallAnswers(path)
			case <-time.After(patience):
				return nil
			}
		},
		func(client *wire.Client) error {
			waiting.Store(0)
			allThere = make(chan struct{})
			return wire.Each(n, n, func(i int) error { return client.Expect(http.StatusOK, routeRequest(i)) })
		},
	}
}

var smallAnswers = wire.Always(wire.Response(http.StatusOK, 1<<10))
