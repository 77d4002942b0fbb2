package main

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/caddybreaker/caddy-breaker/bench/internal/report"
	"github.com/caddybreaker/caddy-breaker/bench/internal/rig"
	"github.com/caddybreaker/caddy-breaker/bench/internal/stats"
	"github.com/caddybreaker/caddy-breaker/bench/internal/wire"
)

func init() {
	register(suite{name: "admin", order: 35, benchmarks: []benchmark{{"crowd", adminCalls}}})
}

const (
	crowdSize = 100_000
	crowdSite = "circuit_breaker {\nkey header X-Tenant\nthreshold 1\ncooldown 1h\n}\n" + bareProxy
	// Each reset needs its circuits opened again, which takes far longer than it does.
	maxResets = 3

	bystanderRate = 2000
	bystanderTime = 100 * time.Millisecond
	stallMillis   = 50
)

// A crowd is a Caddy with crowdSize open circuits, and a healthy key on the same route.
type crowd struct {
	*rig.Caddy
	client *wire.Client
}

// An adminCall is one row of the table.
type adminCall struct {
	measure      string
	targetMillis float64 // 0 for none
	rounds       int
	prepare, do  func() error
}

func adminCalls(r *rig.Rig, table *report.Table) error {
	c, err := startCrowd(r)
	if err != nil {
		return err
	}
	var quiet [][]float64
	for range r.Rounds {
		millis, err := c.bystanders()
		if err != nil {
			return err
		}
		quiet = append(quiet, millis)
	}
	table.Add(trafficRow("Healthy requests, no admin call", quiet))

	idle := func() error { return nil }
	firstPage := c.reading("/circuit_breaker/circuits", fmt.Sprintf(`"total":%d`, crowdSize+1))
	page := func(query string) func() error {
		return c.reading("/circuit_breaker/circuits?"+query, `"state":"open"`)
	}
	if err := r.ProfileCaddy(c.Caddy, "list", firstPage); err != nil {
		return err
	}
	for _, call := range []adminCall{
		{"First page of 100", 50, r.Rounds, idle, firstPage},
		{"Page of 100 at offset 50,000", 50, r.Rounds, idle, page("offset=50000")},
		{"Last page of 1,000", 50, r.Rounds, idle, page("offset=99000&limit=1000")},
		{"One key's circuit", 50, r.Rounds, idle, page("key=" + tenants(1)[0])},
		{"Scrape of `/metrics`", 0, r.Rounds, idle, c.reading("/metrics", fmt.Sprintf(`state="open"} %d`, crowdSize))},
		{"Reset of all", 100, min(r.Rounds, maxResets), c.openAll, c.resetAll},
	} {
		if err := c.measure(call, table); err != nil {
			return fmt.Errorf("%s: %w", call.measure, err)
		}
	}
	return nil
}

func startCrowd(r *rig.Rig) (crowd, error) {
	up, down := wire.Response(http.StatusOK, 1<<10), wire.Response(http.StatusServiceUnavailable, 0)
	upstream, err := r.Upstream(func(path []byte) []byte {
		if string(path) == "/down" {
			return down
		}
		return up
	})
	if err != nil {
		return crowd{}, err
	}
	caddy, err := r.Site(strings.ReplaceAll(crowdSite, "UPSTREAM", upstream), rig.NoLog)
	if err != nil {
		return crowd{}, err
	}
	c := crowd{caddy, r.Client(caddy.Addr, patience)}
	return c, c.openAll()
}

func (c crowd) openAll() error {
	keys := tenants(crowdSize)
	return wire.Each(callers, crowdSize, func(i int) error {
		return c.client.Expect(http.StatusServiceUnavailable, wire.Request("GET", "/down", 0, "X-Tenant: "+keys[i]))
	})
}

func (c crowd) reading(path, want string) func() error {
	return func() error {
		body, err := c.Get(path)
		return errors.Join(err, wantText(body, want))
	}
}

func (c crowd) resetAll() error {
	res, err := http.Post("http://"+c.Admin+"/circuit_breaker/reset", "application/json", strings.NewReader(`{"all":true}`))
	if err != nil {
		return err
	}
	defer res.Body.Close()
	body, err := io.ReadAll(res.Body)
	return errors.Join(err, wantText(body, fmt.Sprintf(`"reset":%d`, crowdSize)))
}

func wantText(body []byte, want string) error {
	if !bytes.Contains(body, []byte(want)) {
		return fmt.Errorf("no %s in %.200q", want, body)
	}
	return nil
}

// measure times a call, and the healthy requests of the bystanderTime that it begins.
func (c crowd) measure(call adminCall, table *report.Table) error {
	var calls []float64
	var requests [][]float64
	for range call.rounds {
		if err := call.prepare(); err != nil {
			return err
		}
		var callErr error
		var calling sync.WaitGroup
		calling.Go(func() {
			start := time.Now()
			callErr = call.do()
			calls = append(calls, time.Since(start).Seconds()*1000)
		})
		latencies, err := c.bystanders()
		calling.Wait()
		if err := errors.Join(err, callErr); err != nil {
			return err
		}
		requests = append(requests, latencies)
	}

	row := report.Row{Measure: call.measure, Ours: fmt.Sprintf("%s, slowest %.1f", report.Millis(calls), slices.Max(calls))}
	if call.targetMillis > 0 {
		row.Target = report.Check(fmt.Sprintf("< %g ms", call.targetMillis), stats.Median(calls) < call.targetMillis)
	}
	table.Add(row)
	table.Add(trafficRow("Healthy requests meanwhile", requests))
	return nil
}

func trafficRow(measure string, rounds [][]float64) report.Row {
	var p99s []float64
	for _, millis := range rounds {
		p99s = append(p99s, stats.Quantile(millis, 0.99))
	}
	slowest := slices.Max(slices.Concat(rounds...))
	return report.Row{
		Measure: measure,
		Ours:    fmt.Sprintf("a round's p99 %s, slowest %.1f", report.Millis(p99s), slowest),
		Target:  report.Check(fmt.Sprintf("all < %d ms", stallMillis), slowest < stallMillis),
	}
}

func (c crowd) bystanders() ([]float64, error) {
	return c.client.Latencies(bystanderRate, bystanderTime, wire.Request("GET", "/up", 0, "X-Tenant: healthy"))
}
