package main

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"time"

	"github.com/caddybreaker/caddy-breaker/bench/internal/report"
	"github.com/caddybreaker/caddy-breaker/bench/internal/rig"
	"github.com/caddybreaker/caddy-breaker/bench/internal/stats"
	"github.com/caddybreaker/caddy-breaker/bench/internal/wire"
)

const (
	callers       = 32
	turnLength    = 25 * time.Millisecond
	turnsPerRound = 10
	patience      = 10 * time.Second

	// bareProxy keeps more idle connections than there are callers, so that it never redials.
	bareProxy = "reverse_proxy UPSTREAM {\ntransport http {\nkeepalive_idle_conns_per_host 256\n}\n}"
)

// A throughput compares the request rates of two Caddy sites, each in its own
// process on the same core. UPSTREAM in their directives is the upstream's address.
type throughput struct {
	measure string
	target  report.Target
	ours    string
	peer    site
	rival   *rival // if set, it runs in place of the peer's directives
	traffic traffic
	globals string // further global options, for both sides
	answer  []byte // the upstream's
	refused bool   // clients get 503 and the upstream is spared; otherwise they get 200
}

type site struct{ name, directives string }

// A traffic returns a function that sends one request to addr and returns the status.
type traffic func(r *rig.Rig, addr string) func() (int, error)

func (t throughput) run(r *rig.Rig, table *report.Table) error {
	if err := r.Pin(); err != nil {
		return err
	}
	var hits atomic.Int64
	upstream, err := r.Upstream(func([]byte) []byte {
		hits.Add(1)
		return t.answer
	})
	if err != nil {
		return err
	}
	ours, err := t.start(r, "ours", t.ours, upstream)
	if err != nil {
		return err
	}
	peer, err := t.startPeer(r, upstream)
	if err != nil {
		return err
	}
	hits.Store(0)
	rates, err := stats.Interleave(r.Rounds, turnsPerRound, ours, peer)
	if err != nil {
		return err
	}
	if t.refused && hits.Load() > 0 {
		return fmt.Errorf("%d requests reached the upstream and were not refusals", hits.Load())
	}
	table.Add(report.Row{
		Measure: t.measure,
		Ours:    fmt.Sprintf("%.0f/s", stats.Median(rates[0])),
		Peer:    fmt.Sprintf("%s %.0f/s", t.peer.name, stats.Median(rates[1])),
		Ratio:   stats.Ratio(rates[0], rates[1]),
		Target:  t.target,
	})
	return nil
}

// status is what every request should get.
func (t throughput) status() int {
	if t.refused {
		return http.StatusServiceUnavailable
	}
	return http.StatusOK
}

func (t throughput) startPeer(r *rig.Rig, upstream string) (stats.Side, error) {
	if t.rival == nil {
		return t.start(r, "peer", t.peer.directives, upstream)
	}
	process, addr, err := t.rival.launch(r, upstream, t.status())
	if err != nil {
		return nil, err
	}
	return turns(process, t.load(r, "peer", addr))
}

// start runs one side's Caddy.
func (t throughput) start(r *rig.Rig, side, directives, upstream string) (stats.Side, error) {
	caddy, err := r.Site(strings.ReplaceAll(directives, "UPSTREAM", upstream), t.globals)
	if err != nil {
		return nil, err
	}
	load := t.load(r, side, caddy.Addr)
	if err := r.ProfileCaddy(caddy, side, load.warm); err != nil {
		return nil, err
	}
	return turns(caddy.Process, load)
}

// A load sends requests for a while, and counts them.
type load func(time.Duration) (int, error)

func (t throughput) load(r *rig.Rig, side, addr string) load {
	send, want := t.traffic(r, addr), t.status()
	return func(duration time.Duration) (int, error) {
		return wire.ClosedLoop(callers, duration, func() error {
			status, err := send()
			if err == nil && status != want {
				return fmt.Errorf("%s answered %d, not %d", side, status, want)
			}
			return err
		})
	}
}

// warm also trips a proxy whose upstream is down.
func (l load) warm() error {
	_, err := l(200 * time.Millisecond)
	return err
}

// turns are timed by the proxy's own CPU clock, read from the end of one turn to
// the end of the next. So a collection that outlasts a turn is charged to its
// owner, and a load generator that can't keep up doesn't level the two sides.
func turns(proxy *rig.Process, load load) (stats.Side, error) {
	if err := load.warm(); err != nil {
		return nil, err
	}
	used, err := proxy.CPUTime()
	return func() (float64, float64, error) {
		requests, loadErr := load(turnLength)
		before := used
		var clockErr error
		used, clockErr = proxy.CPUTime()
		return float64(requests), (used - before).Seconds(), errors.Join(loadErr, clockErr)
	}, err
}

// repeat sends the requests in turn over HTTP/1.1.
func repeat(requests ...[]byte) traffic {
	return func(r *rig.Rig, addr string) func() (int, error) {
		client := r.Client(addr, patience)
		var sent atomic.Int64
		return func() (int, error) { return client.Do(requests[int(sent.Add(1))%len(requests)]) }
	}
}

// getOverH2 multiplexes GETs over cleartext HTTP/2.
func getOverH2(path string) traffic {
	return func(r *rig.Rig, addr string) func() (int, error) {
		transport := &http.Transport{Protocols: new(http.Protocols), MaxConnsPerHost: 1}
		transport.Protocols.SetUnencryptedHTTP2(true)
		client := &http.Client{Transport: transport, Timeout: patience}
		r.Cleanup(client.CloseIdleConnections)
		return func() (int, error) {
			res, err := client.Get("http://" + addr + path)
			if err != nil {
				return 0, err
			}
			defer res.Body.Close()
			_, err = io.Copy(io.Discard, res.Body)
			return res.StatusCode, err
		}
	}
}

// tenants returns n distinct keys of 14 bytes.
func tenants(n int) []string {
	keys := make([]string, n)
	for i := range keys {
		keys[i] = fmt.Sprintf("tenant-%07d", i)
	}
	return keys
}
