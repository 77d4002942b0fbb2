package e2e

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddybreaker/caddy-breaker/internal/testkit"
)

var (
	soakTime = flag.Duration("soak.time", 8*time.Second, "how long the soak sends its mix")
	soakRate = flag.Int("soak.rate", 100, "clients that the soak starts each second; some send several requests")
	soakSeed = flag.Uint64("soak.seed", 1, "seed of the soak's choices")
	soakBare = flag.Bool("soak.bare", false, "soak Caddy without circuit_breaker, to tell its faults from ours")
)

const (
	soakRound      = time.Minute // the longest storm between two checks
	soakMaxClients = 256         // at once; a slow machine lowers the rate instead of piling them up
)

// A soak is a fleet of two instances, their upstreams and their Redis.
type soak struct {
	t         *testing.T
	nodes     []*soakNode
	upstreams []*soakUpstream
	redis     *testkit.Redis
	random    *rand.Rand // the test goroutine's; clients have their own
	clients   uint64
	requests  atomic.Int64
	runs      sync.Map // the writes that an upstream has run

	mu     sync.Mutex
	seen   map[string]int
	faults map[string]int
}

// TestSoak alternates storms with calms, in which everything has to recover.
// docs/testing.md says how to run it for longer.
func TestSoak(t *testing.T) {
	s := startSoak(t)
	defer s.report()
	for _, route := range soakRoutes {
		s.visit(s.nodes[0], "/"+route.name+"/") // leaves stale copies
	}
	// A long soak's warm-up has to fill what is bounded, above all the history of events.
	warmUp := *soakTime / 3
	s.rounds(warmUp)
	for _, node := range s.nodes {
		node.noteFootprint()
	}
	s.rounds(*soakTime - warmUp)
	for extra := 0; extra < 5 && len(s.unseen()) > 0; extra++ { // on a starved machine
		s.rounds(5 * time.Second)
	}
	if unseen := s.unseen(); len(unseen) > 0 {
		t.Errorf("the mix led to none of %q", unseen)
	}
	for _, node := range s.nodes {
		node.wantFootprint()
	}
}

func (s *soak) rounds(length time.Duration) {
	for left := length; left > 0 && !s.t.Failed(); left -= soakRound {
		s.storm(min(left, soakRound))
		s.calm()
		for _, node := range s.nodes {
			s.t.Logf("%d requests; %s has %s", s.requests.Load(), node.name, node.footprint())
		}
	}
}

func startSoak(t *testing.T) *soak {
	t.Helper()
	s := &soak{t: t, random: rand.New(rand.NewPCG(*soakSeed, 0)), seen: map[string]int{}, faults: map[string]int{}}
	// At most once needs a Redis that keeps its writes. A killed process loses none that it has not synced.
	s.redis = testkit.StartRedis(t, "--appendonly", "yes", "--appendfsync", "no")
	options := []testkit.Option{testkit.Var("taken", loopbackListener(t).Addr().String())}
	for _, name := range []string{"first", "second", "standby"} {
		up := s.startUpstream(name)
		s.upstreams = append(s.upstreams, up)
		options = append(options, up.Upstream)
	}
	for _, name := range []string{"east", "west"} {
		s.nodes = append(s.nodes, s.startNode(name, options))
	}
	return s
}

// storm sends the mix of clients while everything around them goes wrong.
func (s *soak) storm(length time.Duration) {
	var group sync.WaitGroup
	defer group.Wait()
	for _, up := range s.upstreams {
		up.setMood(moodFlaky)
	}
	end := time.Now().Add(length)
	group.Go(func() { s.sendClients(&group, length) })

	const beatsPerSecond = 4
	beat := time.NewTicker(time.Second / beatsPerSecond)
	defer beat.Stop()
	for n := 0; n < 3*beatsPerSecond || time.Now().Before(end); n++ { // it takes three seconds for one of everything
		node, random := soakPick(s.random, s.nodes...), rand.New(rand.NewPCG(s.random.Uint64(), 0))
		group.Go(func() { s.callAdmin(node, random) }) // races with the reload
		switch n % beatsPerSecond {
		case 0:
			soakPick(s.random, s.upstreams...).setMood(soakPick(s.random, soakMoods...))
		case 1:
			s.reload(node, n/beatsPerSecond%3 == 0)
		case 2:
			s.shakeRedis(n / beatsPerSecond)
		}
		<-beat.C
	}
}

// sendClients starts clients at the given rate, however slowly they are answered.
func (s *soak) sendClients(group *sync.WaitGroup, length time.Duration) {
	slots := make(chan struct{}, soakMaxClients)
	start, gap := time.Now(), time.Second/time.Duration(*soakRate)
	for due := time.Duration(0); due < length && time.Since(start) < length; due += gap {
		time.Sleep(due - time.Since(start))
		slots <- struct{}{}
		s.clients++
		random := rand.New(rand.NewPCG(*soakSeed, s.clients))
		group.Go(func() {
			defer func() { <-slots }()
			s.actAsClient(random)
		})
	}
}

// shakeRedis takes Redis away for one second in five.
func (s *soak) shakeRedis(second int) {
	switch second % 5 {
	case 1:
		s.redis.Kill()
	case 2:
		s.redis.Restart()
		s.note("Redis restart")
	}
}

// calm heals everything. With no operator's help, every circuit then has to
// close and every slot has to come back.
func (s *soak) calm() {
	for _, up := range s.upstreams {
		up.setMood(moodHealed)
	}
	s.redis.Restart()
	for _, node := range s.nodes {
		node.hangUp()
		node.await("every circuit to close", func() string { return s.visitUnclosed(node) })
	}
	for _, node := range s.nodes {
		node.await("every request to end", node.unfinished)
		node.wantCleanLog()
	}
}

func soakPick[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

func (s *soak) note(what string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.seen[what]++
}

// fault fails the test, and describes the first few of each kind.
func (s *soak) fault(kind, format string, args ...any) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.faults[kind]++; s.faults[kind] <= 3 {
		s.t.Errorf("%s: %s", kind, fmt.Sprintf(format, args...))
	}
}

// unseen keeps the soak from passing because nothing happened.
func (s *soak) unseen() []string {
	events := []string{"answer", "broken answer", "client left", "socket echo", "gRPC echo", "reload", "failed reload", "admin call"}
	if !*soakBare {
		events = append(events, "refusal", "stale copy", "replay", "Redis restart")
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.DeleteFunc(events, func(what string) bool { return s.seen[what] > 0 })
}

func (s *soak) report() {
	s.mu.Lock()
	defer s.mu.Unlock()
	var table strings.Builder
	for _, what := range slices.Sorted(maps.Keys(s.seen)) {
		fmt.Fprintf(&table, "%9d %s\n", s.seen[what], what)
	}
	s.t.Logf("seed %d, %d requests, faults %v\n%s", *soakSeed, s.requests.Load(), s.faults, &table)
}
