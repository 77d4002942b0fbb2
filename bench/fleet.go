package main

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/caddybreaker/caddy-breaker/bench/internal/report"
	"github.com/caddybreaker/caddy-breaker/bench/internal/rig"
	"github.com/caddybreaker/caddy-breaker/bench/internal/stats"
	"github.com/caddybreaker/caddy-breaker/bench/internal/wire"
)

func init() {
	get := repeat(wire.Request("GET", "/items/42", 0))
	register(suite{name: "fleet", order: 70, benchmarks: []benchmark{
		{"healthy", fleetRate(throughput{
			measure: "Healthy GETs of 1 KiB", ours: "circuit_breaker\n" + bareProxy, traffic: get, answer: wire.Response(http.StatusOK, 1<<10),
		})},
		{"refusal", fleetRate(throughput{
			measure: "Refusals", ours: "circuit_breaker {\ncooldown 1h\n}\n" + bareProxy, traffic: get,
			answer: wire.Response(http.StatusServiceUnavailable, 0), refused: true,
		})},
		{"stale", fleetRate(throughput{
			measure: "Healthy GETs of one public URL, `stale`", ours: "circuit_breaker {\nstale\n}\n" + bareProxy, traffic: get,
			answer: wire.Response(http.StatusOK, 1<<10, "Cache-Control: public"),
		})},
		{"spread", fleetSpread},
		{"faults", fleetFaults},
		{"flood", fleetFlood},
		{"gobreaker", fleetBesideGobreaker},
		{"scale", fleetScale},
	}})
}

// fleetRate compares one site with and without the redis option.
func fleetRate(t throughput) func(*rig.Rig, *report.Table) error {
	return func(r *rig.Rig, table *report.Table) error {
		server, err := startRedis(r)
		if err != nil {
			return err
		}
		if err := r.Pin(); err != nil {
			return err
		}
		upstream, err := r.Upstream(wire.Always(t.answer))
		if err != nil {
			return err
		}
		alone, errAlone := t.start(r, "peer", t.ours, upstream)
		t.globals = server.option()
		joined, errJoined := t.start(r, "ours", t.ours, upstream)
		if err := errors.Join(errAlone, errJoined); err != nil {
			return err
		}
		cost := server.meter()
		rates, err := stats.Interleave(r.Rounds, turnsPerRound, joined, alone)
		if err != nil {
			return err
		}
		table.Add(report.Row{
			Measure: t.measure, Ratio: stats.Ratio(rates[0], rates[1]), Target: report.AtLeast(0.97),
			Ours: fmt.Sprintf("%.0f/s, with %.1f Redis calls/s", stats.Median(rates[0]), cost().calls),
			Peer: fmt.Sprintf("without Redis %.0f/s", stats.Median(rates[1])),
		})
		return nil
	}
}

// caddyFleet is three Caddy processes with a circuit per X-Tenant. Their upstream fails /fail.
type caddyFleet struct {
	redis   *redisServer
	caddies []*rig.Caddy
	clients []*wire.Client
}

func startCaddyFleet(r *rig.Rig, cooldown string) (*caddyFleet, error) {
	good, bad := wire.Response(http.StatusOK, 100), wire.Response(http.StatusBadGateway, 0)
	upstream, errUpstream := r.Upstream(func(path []byte) []byte {
		if string(path) == "/fail" {
			return bad
		}
		return good
	})
	server, errRedis := startRedis(r)
	if err := errors.Join(errUpstream, errRedis); err != nil {
		return nil, err
	}
	f := &caddyFleet{redis: server}
	for range 3 {
		c, err := r.Site("circuit_breaker shop {\nthreshold 1\nkey header X-Tenant\ncooldown "+cooldown+"\n}\nreverse_proxy "+upstream, server.option(), rig.NoLog)
		if err != nil {
			return nil, err
		}
		f.caddies, f.clients = append(f.caddies, c), append(f.clients, r.Client(c.Addr, patience))
	}
	return f, nil
}

func (f *caddyFleet) send(member int, path, key string) (int, error) {
	return f.clients[member%3].Do(wire.Request("GET", path, 0, "X-Tenant: "+key))
}

func (f *caddyFleet) trip(member int, key string) error {
	_, err := f.send(member, "/fail", key)
	return err
}

func (f *caddyFleet) admin(member int, action, body string) error {
	res, err := http.Post("http://"+f.caddies[member%3].Admin+"/circuit_breaker/"+action, "application/json", strings.NewReader(body))
	if err != nil {
		return err
	}
	_, err = io.Copy(io.Discard, res.Body)
	return errors.Join(err, res.Body.Close())
}

// await returns once every admin API lists key's circuit, or none does. A closed one is not listed.
func (f *caddyFleet) await(key string, listed bool) error {
	for _, c := range f.caddies {
		err := waitFor(func() bool {
			list, err := c.Get("/circuit_breaker/circuits?key=" + key)
			return err == nil && strings.Contains(string(list), key) == listed
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func waitFor(done func() bool) error {
	for began := time.Now(); !done(); time.Sleep(200 * time.Microsecond) {
		if time.Since(began) > time.Minute {
			return errors.New("the fleet did not agree within a minute")
		}
	}
	return nil
}

func msSince(t time.Time) float64 { return time.Since(t).Seconds() * 1000 }

// load sends 1,000 healthy requests a second, over all members, until stop is called.
func (f *caddyFleet) load() (stop func() (latencies []float64, failed int)) {
	var mu sync.Mutex
	var latencies []float64
	var failed int
	var stopped atomic.Bool
	var running sync.WaitGroup
	running.Go(func() {
		for !stopped.Load() {
			wire.OpenLoop(1000, 100*time.Millisecond, func(i int) {
				began := time.Now()
				status, err := f.send(i, "/", "healthy")
				mu.Lock()
				defer mu.Unlock()
				if latencies = append(latencies, msSince(began)); err != nil || status != http.StatusOK {
					failed++
				}
			})
		}
	})
	return func() ([]float64, int) {
		stopped.Store(true)
		running.Wait()
		return latencies, failed
	}
}

// fleetSpread times each event from the request that causes it until all three admin APIs show it.
func fleetSpread(r *rig.Rig, table *report.Table) error {
	f, err := startCaddyFleet(r, "1s")
	if err != nil {
		return err
	}
	defer f.load()()
	probe := func(member int, key string) error {
		return waitFor(func() bool {
			status, _ := f.send(member+1, "/", key)
			return status == http.StatusOK
		})
	}
	for _, event := range []struct {
		name   string
		cause  func(member int, key string) error
		listed bool
	}{
		{"A trip", f.trip, true},
		{"A close", probe, false},
		{"A hold", func(member int, key string) error { return f.admin(member, "open", `{"key":"`+key+`"}`) }, true},
		{"A reset", func(member int, key string) error { return f.admin(member+1, "reset", `{"key":"`+key+`"}`) }, false},
	} {
		var times []float64
		for i, key := range tenants(100) {
			time.Sleep(60 * time.Millisecond)
			began := time.Now()
			if err := errors.Join(event.cause(i, key), f.await(key, event.listed)); err != nil {
				return err
			}
			times = append(times, msSince(began))
		}
		p99 := stats.Quantile(times, 0.99)
		table.Add(report.Row{
			Measure: event.name + " reaches all of 3 instances under 1,000 requests/s",
			Ours:    fmt.Sprintf("p50 %s, p99 %.1f ms", report.Millis(times), p99), Target: report.Check("p99 ≤ 100 ms", p99 <= 100),
		})
	}
	return nil
}

// fleetFaults takes Redis away for three seconds, in which each member trips a circuit.
func fleetFaults(r *rig.Rig, table *report.Table) error {
	f, err := startCaddyFleet(r, "1h")
	if err != nil {
		return err
	}
	signal := func(s syscall.Signal) func() error { return func() error { return syscall.Kill(f.redis.pid, s) } }
	nothing := func() error { return nil }
	keys := tenants(9)
	for i, fault := range []struct {
		name       string
		harm, mend func() error
	}{
		{"well", nothing, nothing},
		{"frozen for 3 s", signal(syscall.SIGSTOP), signal(syscall.SIGCONT)},
		{"killed, and restarted empty after 3 s", signal(syscall.SIGKILL), f.redis.start},
	} {
		stop := f.load()
		err := fault.harm()
		for member, key := range keys[3*i:][:3] {
			time.Sleep(time.Second)
			err = errors.Join(err, f.trip(member, key))
		}
		err = errors.Join(err, fault.mend())
		back := time.Now()
		for _, key := range keys[:3*i+3] {
			err = errors.Join(err, f.await(key, true))
		}
		agreed := msSince(back)
		latencies, failed := stop()
		if err != nil {
			return err
		}
		table.Add(report.Row{
			Measure: "Redis " + fault.name + ", under 1,000 requests/s",
			Ours: fmt.Sprintf("%d failed, p99 %.1f ms, slowest %.0f ms; all agree after %.0f ms",
				failed, stats.Quantile(latencies, 0.99), stats.Quantile(latencies, 1), agreed),
			Target: report.Check("none fails, ≤ 2 s", failed == 0 && agreed <= 2000),
		})
	}
	return nil
}

func fleetFlood(r *rig.Rig, table *report.Table) error {
	f, err := startCaddyFleet(r, "1h")
	if err != nil {
		return err
	}
	var sent atomic.Int64
	cost := f.redis.meter()
	keys, err := wire.ClosedLoop(callers, 5*time.Second, func() error {
		n := sent.Add(1)
		return f.trip(int(n), fmt.Sprint(n))
	})
	used := cost()
	table.Add(report.Row{
		Measure: fmt.Sprintf("A flood of %d failing keys in 5 s, on 3 instances", keys),
		Ours:    fmt.Sprintf("%s; %s", f.redis.stored(), used),
	})
	return err
}
