package main

import (
	"cmp"
	"fmt"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"text/template"
	"time"

	"github.com/caddybreaker/caddy-breaker/bench/internal/report"
	"github.com/caddybreaker/caddy-breaker/bench/internal/rig"
)

func init() {
	register(suite{name: "drill", order: 50, benchmarks: []benchmark{{"harm", drill}}})
}

// A contender is a proxy with one way of configuring it.
type contender struct {
	name   string
	config string // a template in drill/, given the contender's lanes
	start  starter
	ours   bool
	// Whether its config changes for faults of single services or replicas.
	perService, perReplica bool
}

// The first contender is the one that the target is about.
var contenders = []contender{
	{name: "Ours", config: "ours.Caddyfile.tmpl", start: startCaddy, ours: true, perService: true, perReplica: true},
	{name: "Ours, `key route` alone", config: "ours.Caddyfile.tmpl", start: startCaddy, ours: true},
	{name: "Caddy", config: "caddy.Caddyfile.tmpl", start: startCaddy},
	{name: "HAProxy", config: "haproxy.cfg.tmpl", start: (*rig.Rig).HAProxy},
	{name: "HAProxy, stick table", config: "haproxy.cfg.tmpl", start: (*rig.Rig).HAProxy, perService: true},
	{name: "Traefik", config: "traefik.yml.tmpl", start: (*rig.Rig).Traefik},
}

// Each round stretches every outage by one of these. They divide one second and two
// seconds evenly, so that nobody gains from a probe that happens to fall just after the end.
var drillStretches = []time.Duration{-5 * time.Second / 6, -time.Second / 6, time.Second / 2}

const (
	drillTracks = 7                      // faults played at once
	stallLimit  = 250 * time.Millisecond // well short of the proxies' timeout
)

// drillLanes is indexed by contender, fault and round.
type drillLanes [][][]*lane

func drill(r *rig.Rig, table *report.Table) error {
	lanes := make(drillLanes, len(contenders))
	for c := range contenders {
		if err := lanes.setUp(r, c); err != nil {
			return fmt.Errorf("%s: %w", contenders[c].name, err)
		}
	}
	stall := watchStalls()
	lanes.play()
	lanes.report(table)
	if longest := stall(); longest > stallLimit {
		return fmt.Errorf("these figures are void: the machine was so busy that the upstreams stalled for %s", longest.Round(time.Millisecond))
	}
	return lanes.chart(table)
}

// setUp starts a contender with a listener and upstreams of its own for each
// fault and round. Where an earlier contender has the very same config, it shares that one's lanes.
func (d drillLanes) setUp(r *rig.Rig, c int) error {
	d[c] = make([][]*lane, len(faults))
	var own []*lane
	for f, fault := range faults {
		perService, perReplica := contenders[c].perService && fault.services != nil, contenders[c].perReplica && fault.replicas > 0
		twin := slices.IndexFunc(contenders, func(other contender) bool { return other.config == contenders[c].config })
		if twin < c && d[twin][f][0].PerService == perService && d[twin][f][0].PerReplica == perReplica {
			d[c][f] = d[twin][f]
			continue
		}
		for round, stretch := range drillStretches {
			l := &lane{
				Name: fmt.Sprintf("fault%d-round%d", f, round), PerService: perService, PerReplica: perReplica,
				fault: fault.stretched(stretch), seed: uint64(round),
			}
			if err := l.listen(r); err != nil {
				return err
			}
			d[c][f] = append(d[c][f], l)
		}
		own = append(own, d[c][f]...)
	}
	return contenders[c].launch(r, own)
}

func (l *lane) listen(r *rig.Rig) (err error) {
	for replica := range max(l.fault.replicas, 1) {
		addr, err := r.Upstream(l.upstream(replica))
		if err != nil {
			return err
		}
		l.Upstreams = append(l.Upstreams, addr)
	}
	l.Listen, err = rig.FreeAddr()
	return err
}

func (c contender) launch(r *rig.Rig, lanes []*lane) error {
	layout, err := template.ParseFiles(filepath.Join("drill", c.config))
	if err != nil {
		return err
	}
	var config strings.Builder
	if err := layout.Execute(&config, lanes); err != nil {
		return err
	}
	var addrs []string
	for _, l := range lanes {
		addrs = append(addrs, l.Listen)
	}
	_, err = c.start.serving(r, config.String(), http.StatusOK, addrs...)
	return err
}

// play runs each round of each fault through all contenders at the same moment, longest first.
func (d drillLanes) play() {
	var trials [][]*lane
	for f := range faults {
		for round := range drillStretches {
			var trial []*lane
			for c := range contenders {
				if l := d[c][f][round]; !slices.Contains(trial, l) {
					trial = append(trial, l)
				}
			}
			trials = append(trials, trial)
		}
	}
	slices.SortFunc(trials, func(a, b []*lane) int { return cmp.Compare(b[0].fault.length, a[0].fault.length) })

	var all sync.WaitGroup
	tracks := make(chan struct{}, drillTracks)
	for _, trial := range trials {
		tracks <- struct{}{}
		all.Go(func() {
			defer func() { <-tracks }()
			// On a whole second, so that the stretches also spread evenly against periodic health checks.
			time.Sleep(time.Until(time.Now().Truncate(time.Second).Add(time.Second)))
			var together sync.WaitGroup
			for _, l := range trial {
				together.Go(l.drive)
			}
			together.Wait()
		})
	}
	all.Wait()
}

// watchStalls returns a function that ends the watch and gives the longest time
// for which this program didn't get to run.
func watchStalls() func() time.Duration {
	const tick = 10 * time.Millisecond
	result := make(chan time.Duration)
	go func() {
		var longest time.Duration
		for {
			due := time.Now().Add(tick)
			select {
			case result <- longest:
				return
			case <-time.After(tick):
				longest = max(longest, time.Since(due))
			}
		}
	}()
	return func() time.Duration { return <-result }
}

func startCaddy(r *rig.Rig, config string, addrs ...string) (*rig.Process, error) {
	caddy, err := r.Caddy(rig.NoLog, config, addrs...)
	if err != nil {
		return nil, err
	}
	return caddy.Process, nil
}
