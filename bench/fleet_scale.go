package main

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/sony/gobreaker/v2"

	"github.com/caddybreaker/caddy-breaker/bench/internal/report"
	"github.com/caddybreaker/caddy-breaker/bench/internal/rig"
	"github.com/caddybreaker/caddy-breaker/bench/internal/stats"
	"github.com/caddybreaker/caddy-breaker/bench/internal/wire"
	"github.com/caddybreaker/caddy-breaker/breaker"
	"github.com/caddybreaker/caddy-breaker/internal/fleet"
	"github.com/caddybreaker/caddy-breaker/internal/fleet/link"
	"github.com/caddybreaker/caddy-breaker/internal/holds"
)

// A fleetMember is an instance's fleet client and circuits, without Caddy.
type fleetMember struct {
	*breaker.Breaker
	open atomic.Int64 // circuits that are not closed
}

func joinFleet(r *rig.Rig, server *redisServer, cooldown time.Duration) (*fleetMember, error) {
	l, err := link.New(server.url(), "caddy-breaker")
	if err != nil {
		return nil, err
	}
	m, client := new(fleetMember), fleet.New(l, time.Now)
	name := fleet.Name{Breaker: "shop.example.com", Route: "/api/*", Keying: "header X-Tenant"}
	options := client.Options(name, func(t breaker.Transition) {
		if t.From == breaker.Closed {
			m.open.Add(1)
		}
	})
	// No hold is made, so the book is never written.
	book, errBook := holds.Load(filepath.Join("..", "bin", "no-holds.json"))
	m.Breaker, err = breaker.New(append(options, breaker.WithThreshold(1), breaker.WithCooldown(cooldown))...)
	if err := errors.Join(err, errBook); err != nil {
		return nil, err
	}
	client.Serve(fleet.Host{Holds: book, Tables: []fleet.Table{
		{Name: name, Circuits: m.Breaker, SucceededWithin: func(string, time.Duration) bool { return false }},
	}})
	client.Start()
	r.Cleanup(func() {
		client.Stop()
		l.Close()
	})
	return m, waitFor(client.Up)
}

func (m *fleetMember) fail(key string) (admitted bool) {
	permit, ok := m.Allow(key)
	permit.Fail(breaker.Failure{Cause: "status 503"})
	return ok
}

func fleetScale(r *rig.Rig, table *report.Table) error {
	const instances, circuits, cooldown = 100, 10_000, 30 * time.Second
	server, err := startRedis(r)
	if err != nil {
		return err
	}
	members := make([]*fleetMember, instances)
	for i := range members {
		if members[i], err = joinFleet(r, server, cooldown); err != nil {
			return err
		}
	}
	awaitAll := func(open int) (err error) {
		for _, m := range members {
			err = errors.Join(err, waitFor(func() bool { return m.open.Load() >= int64(open) }))
		}
		return err
	}
	row := func(measure, format string, args ...any) {
		table.Add(report.Row{Measure: "100 instances: " + measure, Ours: fmt.Sprintf(format, args...)})
	}

	keys, began := tenants(circuits+100), time.Now()
	for i, key := range keys[:circuits] {
		members[i%instances].fail(key)
	}
	if err := awaitAll(circuits); err != nil {
		return err
	}
	spread := time.Since(began)
	row("10,000 circuits trip at once", "everywhere after %.1f s; %s", spread.Seconds(), server.stored())
	cost := server.meter()
	time.Sleep(3 * time.Second)
	row("those open, and nothing happens", "%s", cost())

	var times []float64
	cost = server.meter()
	for i, key := range keys[circuits:] {
		time.Sleep(100 * time.Millisecond)
		tripped := time.Now()
		if members[i].fail(key); awaitAll(circuits+i+1) != nil {
			return errors.New("a trip did not spread")
		}
		times = append(times, msSince(tripped))
	}
	row("ten more trips a second", "everywhere in p50 %s, p99 %.1f ms; %s", report.Millis(times), stats.Quantile(times, 0.99), cost())

	joining := time.Now()
	if _, err := joinFleet(r, server, cooldown); err != nil {
		return err
	}
	row("one more joins", "%.0f ms", msSince(joining))

	// Each circuit is asked for on one instance until it has had its probe.
	time.Sleep(time.Until(began.Add(cooldown + spread)))
	var probes atomic.Int64
	cost, began = server.meter(), time.Now()
	wire.OpenLoop(circuits/cooldown.Seconds(), 10*time.Second, func(i int) {
		for range 500 {
			if members[(i+1)%instances].fail(keys[i]) {
				probes.Add(1)
				return
			}
			time.Sleep(10 * time.Millisecond)
		}
	})
	row("all 10,000 fail a probe every 30 s", "%.0f probes/s; %s", float64(probes.Load())/time.Since(began).Seconds(), cost())
	table.Note("Calls, processor time and traffic are Redis's. The 100 instances are fleet clients in one process, which shares the machine with Redis.")
	return nil
}

// lockingStore is the least that gobreaker's DistributedCircuitBreaker needs from Redis.
type lockingStore struct{ *redis.Client }

func (s lockingStore) Lock(name string) error {
	for {
		if won, err := s.SetNX(context.Background(), name, 1, 5*time.Second).Result(); won || err != nil {
			return err
		}
		time.Sleep(time.Millisecond)
	}
}

func (s lockingStore) Unlock(name string) error { return s.Del(context.Background(), name).Err() }

func (s lockingStore) GetData(name string) ([]byte, error) {
	return s.Get(context.Background(), name).Bytes()
}

func (s lockingStore) SetData(name string, data []byte) error {
	return s.Set(context.Background(), name, data, 0).Err()
}

func fleetBesideGobreaker(r *rig.Rig, table *report.Table) error {
	server, err := startRedis(r)
	if err != nil {
		return err
	}
	var ours []*fleetMember
	var theirs []*gobreaker.DistributedCircuitBreaker[struct{}]
	for range 3 {
		m, errOurs := joinFleet(r, server, time.Minute)
		peer, errPeer := gobreaker.NewDistributedCircuitBreaker[struct{}](lockingStore{server.client}, gobreaker.Settings{Name: "shop"})
		if err := errors.Join(errOurs, errPeer); err != nil {
			return err
		}
		ours, theirs = append(ours, m), append(theirs, peer)
	}
	const upstreamTime = 10 * time.Millisecond
	sides := []func(instance int) error{
		func(instance int) error {
			permit, _ := ours[instance].Allow("")
			time.Sleep(upstreamTime)
			permit.Success()
			return nil
		},
		func(instance int) error {
			_, err := theirs[instance].Execute(func() (struct{}, error) {
				time.Sleep(upstreamTime)
				return struct{}{}, nil
			})
			return err
		},
	}
	var rates []float64
	for _, call := range sides {
		var sent atomic.Int64
		began := time.Now()
		made, err := wire.ClosedLoop(callers, 3*time.Second, func() error { return call(int(sent.Add(1) % 3)) })
		if err != nil {
			return err
		}
		rates = append(rates, float64(made)/time.Since(began).Seconds())
	}
	table.Add(report.Row{
		Measure: "Healthy calls of 10 ms through one shared circuit, 32 callers on 3 instances",
		Ours:    fmt.Sprintf("%.0f/s", rates[0]), Peer: fmt.Sprintf("gobreaker on Redis %.0f/s", rates[1]),
		Ratio: stats.Ratio(rates[:1], rates[1:]),
	})
	table.Note("gobreaker's `DistributedCircuitBreaker` holds a lock in Redis for the whole of each call, and needs at least four commands for it. " +
		"It runs here on a minimal store that retries the lock every millisecond, in place of its own, which locks with redsync.")
	return nil
}
