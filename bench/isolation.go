package main

import (
	"fmt"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/caddybreaker/caddy-breaker/bench/internal/report"
	"github.com/caddybreaker/caddy-breaker/bench/internal/rig"
	"github.com/caddybreaker/caddy-breaker/bench/internal/stats"
	"github.com/caddybreaker/caddy-breaker/bench/internal/wire"
)

func init() {
	register(suite{name: "isolation", order: 30, benchmarks: []benchmark{
		{"latency-10ms", neighbourLatency(10 * time.Millisecond)},
		{"latency-instant", neighbourLatency(0)},
		{"footprint", floodFootprint},
	}})
}

const (
	checkoutRate = 500
	floodRate    = 2000
	// Stock Caddy holds every request of a flood, at two descriptors each, so this one is smaller.
	footprintRate    = 400
	footprintSamples = 5
	footprintStep    = 2 * time.Second

	// The default timeout outlasts these runs, so the circuit stays closed and the bulkhead does the work.
	guardedShop = "circuit_breaker {\nbulkhead 50\n}\n" + stockShop
	stockShop   = "reverse_proxy /reports REPORTS\nreverse_proxy /checkout CHECKOUT"
	// floorShop is the least that Caddy can spend on a flood.
	floorShop = "respond /reports 503\nreverse_proxy /checkout CHECKOUT"
)

// A shop is a Caddy in front of a working /checkout and a hung /reports.
type shop struct {
	*rig.Caddy
	buyers, flood *wire.Client
}

func openShops(r *rig.Rig, checkoutTime time.Duration, sites ...string) ([]shop, error) {
	if err := r.Pin(); err != nil {
		return nil, err
	}
	done, ok := make(chan struct{}), wire.Response(http.StatusOK, 1<<10)
	r.Cleanup(func() { close(done) })
	reports, err := r.Upstream(func([]byte) []byte {
		<-done
		return nil
	})
	if err != nil {
		return nil, err
	}
	checkout, err := r.Upstream(func([]byte) []byte {
		time.Sleep(checkoutTime)
		return ok
	})
	if err != nil {
		return nil, err
	}
	var shops []shop
	for _, directives := range sites {
		caddy, err := r.Site(strings.NewReplacer("REPORTS", reports, "CHECKOUT", checkout).Replace(directives))
		if err != nil {
			return nil, err
		}
		shops = append(shops, shop{caddy, r.Client(caddy.Addr, patience), r.Client(caddy.Addr, time.Minute)})
	}
	return shops, nil
}

// floodReports doesn't wait for its requests: those that hang end with Caddy.
func (s shop) floodReports(rate float64, duration time.Duration) {
	request := wire.Request("GET", "/reports", 0)
	wire.OpenLoop(rate, duration, func(int) {
		go func() { _, _ = s.flood.Do(request) }()
	})
}

// checkoutP99 measures /checkout's 99th percentile, in milliseconds, during a flood at the given rate.
func (s shop) checkoutP99(flood float64) stats.Side {
	const duration = 400 * time.Millisecond
	request := wire.Request("GET", "/checkout", 0)
	return func() (float64, float64, error) {
		var flooding sync.WaitGroup
		flooding.Go(func() { s.floodReports(flood, duration) })
		defer flooding.Wait()
		latencies, err := s.buyers.Latencies(checkoutRate, duration, request)
		return stats.Quantile(latencies, 0.99), 1, err
	}
}

func neighbourLatency(checkoutTime time.Duration) func(*rig.Rig, *report.Table) error {
	return func(r *rig.Rig, table *report.Table) error {
		shops, err := openShops(r, checkoutTime, guardedShop, guardedShop, floorShop)
		if err != nil {
			return err
		}
		p99, err := stats.Interleave(r.Rounds, 1, shops[0].checkoutP99(floodRate), shops[1].checkoutP99(0), shops[2].checkoutP99(floodRate))
		if err != nil {
			return err
		}
		row := func(measure, peer string, side int, target report.Target) {
			table.Add(report.Row{
				Measure: measure,
				Ours:    fmt.Sprintf("%.2f ms", stats.Median(p99[0])), Peer: fmt.Sprintf("%s %.2f ms", peer, stats.Median(p99[side])),
				Ratio: stats.Ratio(p99[0], p99[side]), Target: target,
			})
		}
		row(fmt.Sprintf("p99 of a /checkout that takes %d ms, /reports flooded", checkoutTime.Milliseconds()), "quiet", 1, report.AtMost(1.2))
		row("The same", "flood met by `respond 503`", 2, report.Target{})
		return r.ProfileCaddy(shops[0].Caddy, "ours", func() error {
			_, _, err := shops[0].checkoutP99(floodRate)()
			return err
		})
	}
}

func floodFootprint(r *rig.Rig, table *report.Table) error {
	shops, err := openShops(r, 0, guardedShop, stockShop)
	if err != nil {
		return err
	}
	var mib, goroutines [2][]float64
	for range footprintSamples {
		var flooding sync.WaitGroup
		for _, s := range shops {
			flooding.Go(func() { s.floodReports(footprintRate, footprintStep) })
		}
		flooding.Wait()
		for i, s := range shops {
			usage, err := s.Usage()
			if err != nil {
				return err
			}
			mib[i], goroutines[i] = append(mib[i], usage.MiB), append(goroutines[i], usage.Goroutines)
		}
	}
	row := func(measure, format string, series [2][]float64) {
		ours := series[0]
		text := func(values []float64) string { return strings.Trim(fmt.Sprintf(format, values), "[]") }
		table.Add(report.Row{
			Measure: fmt.Sprintf("%s, every %s of the flood", measure, footprintStep),
			Ours:    text(ours), Peer: "stock Caddy " + text(series[1]),
			Target: report.Check("last ≤ 1.2× first", ours[len(ours)-1] <= 1.2*ours[0]),
		})
	}
	row("MiB of heap and stacks", "%.1f", mib)
	row("Goroutines", "%.0f", goroutines)
	return nil
}
