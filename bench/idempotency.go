package main

import (
	"cmp"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"go.etcd.io/bbolt"

	"github.com/caddybreaker/caddy-breaker/bench/internal/report"
	"github.com/caddybreaker/caddy-breaker/bench/internal/rig"
	"github.com/caddybreaker/caddy-breaker/bench/internal/stats"
	"github.com/caddybreaker/caddy-breaker/bench/internal/wire"
)

const (
	idempotent = "circuit_breaker {\nidempotency\n}\n" + bareProxy
	payers     = 64
	receipt    = 256 // bytes
)

func init() {
	replays := func(measure string, size int) throughput {
		return throughput{
			measure: measure, target: report.AtLeast(2),
			ours: idempotent, peer: site{"bare `reverse_proxy`", bareProxy},
			traffic: duplicates, answer: wire.Response(http.StatusOK, size),
		}
	}
	register(suite{name: "idempotency", order: 26, benchmarks: []benchmark{
		{"replays", replays("Replays of 1 KiB", 1<<10).run},
		{"new-keys", newKeys},
		{"million", millionRecords},
	}})
}

func payment(key string) []byte { return wire.Request("POST", "/charges", 64, "Idempotency-Key: "+key) }

// duplicates lets the first request finish alone, so that none gets a 409.
func duplicates(r *rig.Rig, addr string) func() (int, error) {
	send := repeat(payment("order-1"))(r, addr)
	_, _ = send() // the next one would fail too
	return send
}

func newKey() []byte { return payment(rand.Text()) }

// byTheClock is a side timed by the wall clock, since it waits for the disk.
func byTheClock(clients int, do func() error) stats.Side {
	return func() (float64, float64, error) {
		began := time.Now()
		n, err := wire.ClosedLoop(clients, 100*time.Millisecond, do)
		return float64(n), time.Since(began).Seconds(), err
	}
}

func paying(r *rig.Rig, c *rig.Caddy, request func() []byte) func() error {
	client := r.Client(c.Addr, patience)
	return func() error { return client.Expect(http.StatusOK, request()) }
}

func paymentSite(r *rig.Rig, directives string) (*rig.Caddy, error) {
	upstream, err := r.Upstream(wire.Always(wire.Response(http.StatusOK, receipt)))
	if err != nil {
		return nil, err
	}
	return r.Site(strings.ReplaceAll(directives, "UPSTREAM", upstream))
}

func scratchDir(r *rig.Rig) (string, error) {
	dir, err := os.MkdirTemp("", "caddy-breaker-bench-")
	r.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir, err
}

func newKeys(r *rig.Rig, table *report.Table) error {
	dir, dirErr := scratchDir(r)
	ours, oursErr := paymentSite(r, idempotent)
	bare, bareErr := paymentSite(r, bareProxy)
	if err := errors.Join(dirErr, oursErr, bareErr); err != nil {
		return err
	}
	db, err := bbolt.Open(filepath.Join(dir, "peer.db"), 0o600, nil)
	if err != nil {
		return err
	}
	defer db.Close()
	commit := func() error {
		return db.Update(func(tx *bbolt.Tx) error {
			bucket, err := tx.CreateBucketIfNotExists([]byte("keys"))
			if err != nil {
				return err
			}
			return bucket.Put([]byte(rand.Text()), make([]byte, receipt))
		})
	}

	pay, proxy := paying(r, ours, newKey), paying(r, bare, newKey)
	crowd := byTheClock(payers, pay)
	if err := r.ProfileCaddy(ours, "ours", func() error { _, _, err := crowd(); return err }); err != nil {
		return err
	}
	rates, err := stats.Interleave(r.Rounds, 1, crowd, byTheClock(1, pay), byTheClock(1, commit), byTheClock(payers, proxy))
	if err != nil {
		return err
	}
	together, alone, commits, proxied := rates[0], rates[1], rates[2], rates[3]
	add := func(measure string, ours []float64, peerName string, peer []float64, target report.Target) {
		table.Add(report.Row{
			Measure: measure, Ours: fmt.Sprintf("%.0f/s", stats.Median(ours)),
			Peer: fmt.Sprintf("%s %.0f/s", peerName, stats.Median(peer)), Ratio: stats.Ratio(ours, peer), Target: target,
		})
	}
	add("New keys, 64 clients", together, "one synced bbolt commit each, without HTTP", commits, report.AtLeast(5))
	add("The same", together, "one client, which shares no commit", alone, report.AtLeast(5))
	add("The same", together, "bare `reverse_proxy`", proxied, report.Target{})
	const batchDelay = 10 // bbolt's, in milliseconds
	wait := 1000 / stats.Median(alone)
	table.Add(report.Row{
		Measure: "A lone client's new key, with its two commits", Ours: fmt.Sprintf("%.2f ms", wait),
		Peer:   fmt.Sprintf("two synced bbolt commits %.2f ms", 2000/stats.Median(commits)),
		Target: report.Check("no 10 ms batch timer", wait < batchDelay),
	})
	return nil
}

func millionRecords(r *rig.Rig, table *report.Table) error {
	if _, err := r.Site("respond 200"); err != nil { // builds Caddy
		return err
	}
	var starts [2][]float64
	var sides []stats.Side
	for i, records := range []int{0, 1_000_000} {
		dir, err := scratchDir(r)
		if err != nil {
			return err
		}
		if err := writeStore(filepath.Join(dir, "caddy", "circuit_breaker", "idempotency.db"), records); err != nil {
			return err
		}
		var caddy *rig.Caddy
		for range r.Rounds {
			var took time.Duration
			if caddy, took, err = restartIn(r, dir, caddy); err != nil {
				return err
			}
			starts[i] = append(starts[i], took.Seconds()*1000)
		}
		pay, replay := paying(r, caddy, newKey), paying(r, caddy, func() []byte { return payment("order-1") })
		if err := replay(); err != nil {
			return err
		}
		sides = append(sides, byTheClock(payers, pay), byTheClock(1, pay), byTheClock(payers, replay))
	}
	rates, err := stats.Interleave(r.Rounds, 1, sides...)
	if err != nil {
		return err
	}
	add := func(measure, unit string, million, none []float64, slowdown stats.Spread) {
		table.Add(report.Row{
			Measure: "Slowdown from a million records: " + measure, Ours: fmt.Sprintf("%.0f%s", stats.Median(million), unit),
			Peer: fmt.Sprintf("a new store %.0f%s", stats.Median(none), unit), Ratio: slowdown, Target: report.AtMost(1.5),
		})
	}
	add("start to first answer", " ms", starts[1], starts[0], stats.Ratio(starts[1], starts[0]))
	for i, measure := range []string{"new keys, 64 clients", "new keys, one client", "replays"} {
		add(measure, "/s", rates[3+i], rates[i], stats.Ratio(rates[i], rates[3+i]))
	}
	return nil
}

// restartIn replaces running, if there is one, by a Caddy with that data directory,
// and times it from the start to its first new key.
func restartIn(r *rig.Rig, dir string, running *rig.Caddy) (*rig.Caddy, time.Duration, error) {
	if running != nil {
		if res, err := http.Post("http://"+running.Admin+"/stop", "", nil); err == nil {
			_ = res.Body.Close()
		}
		// Opening waits for the lock.
		db, err := bbolt.Open(filepath.Join(dir, "caddy", "circuit_breaker", "idempotency.db"), 0o600, &bbolt.Options{Timeout: patience})
		if err != nil {
			return nil, 0, err
		}
		_ = db.Close()
	}
	given := r.Options.Caddy
	defer func() { r.Options.Caddy = given }()
	program, err := filepath.Abs(cmp.Or(given, "../bin/bench-caddy"))
	r.Options.Caddy = filepath.Join(dir, "caddy.sh")
	script := fmt.Sprintf("#!/bin/sh\nXDG_DATA_HOME=%q exec %q \"$@\"\n", dir, program)
	if err := errors.Join(err, os.WriteFile(r.Options.Caddy, []byte(script), 0o700)); err != nil {
		return nil, 0, err
	}
	began := time.Now()
	caddy, err := paymentSite(r, idempotent)
	if err == nil {
		err = paying(r, caddy, newKey)()
	}
	return caddy, time.Since(began), err
}

// writeStore makes a file of format 1 directly, which takes seconds where Caddy
// would take minutes. The index is as full as random inserts leave it.
func writeStore(path string, records int) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	db, err := bbolt.Open(path, 0o600, &bbolt.Options{InitialMmapSize: records << 10})
	if err != nil {
		return err
	}
	defer db.Close()
	return db.Update(func(tx *bbolt.Tx) (err error) {
		bucket := func(name string, fill float64) *bbolt.Bucket {
			b, _ := tx.CreateBucket([]byte(name)) // can't fail in a new file
			b.FillPercent = fill
			return b
		}
		meta, _, stored, index := bucket("meta", 1), bucket("usage", 1), bucket("records", 0.9), bucket("index", 0.7)
		expiry := uint64(time.Now().Add(time.Hour).UnixMilli())
		indexed := make([]string, records)
		for i := range records {
			slot := binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(nil, expiry), uint64(i))
			key := sha256.Sum256(slot)
			const answered, keyAt, size = 2, 29, 61 + 65 + 50 + receipt
			entry := make([]byte, size)
			entry[4] = answered
			copy(entry[keyAt:], key[:])
			binary.BigEndian.PutUint32(entry, crc32.Checksum(entry[4:], crc32.MakeTable(crc32.Castagnoli)))
			indexed[i], err = string(key[:])+string(slot), errors.Join(err, stored.Put(slot, entry))
		}
		slices.Sort(indexed)
		for _, pair := range indexed {
			err = errors.Join(err, index.Put([]byte(pair[:32]), []byte(pair[32:])))
		}
		return errors.Join(err, meta.Put([]byte("version"), []byte{0, 0, 0, 1}))
	})
}
