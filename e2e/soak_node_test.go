package e2e

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"

	"github.com/caddybreaker/caddy-breaker/internal/testkit"
)

// A soakNode is one Caddy, with a client for each protocol.
type soakNode struct {
	*lane
	name   string
	lanes  map[wire]*lane
	grpc   *grpc.ClientConn
	log    *os.File
	warmed soakFootprint
}

func (s *soak) startNode(name string, options []testkit.Option) *soakNode {
	t := s.t
	n := &soakNode{name: name, lanes: map[wire]*lane{}}
	// The log has a file of its own, since the kit reads all of Caddy's output at each reload.
	global := "log {; output file soak.log {; roll_disabled; }; }; log stdlib {; include http.stdlib; level debug; }"
	// The timers of a closed HTTP/2 connection keep it and its config in memory, by default for five minutes.
	global += "; servers {; timeouts {; read_body_idle 3s; write_idle 3s; idle 3s; }; }"
	if !*soakBare {
		global += "; circuit_breaker {; redis " + s.redis.URL() + "; }"
	}
	options = append(slices.Clone(options), s.suppressRaces(), testkit.Global(strings.ReplaceAll(global, "; ", "\n")))
	caddy := testkit.Start(t, soakConfig(0, ""), options...)
	for _, w := range soakWires {
		l := &lane{Caddy: caddy, t: t, spec: laneSpec{wire: w}}
		l.base, l.client = l.Expand(l.address()), &http.Client{Transport: l.transport()}
		t.Cleanup(l.client.CloseIdleConnections)
		n.lanes[w] = l
	}
	n.lane = n.lanes[wireH2]
	testkit.Eventually(t, "the site's certificate", func() bool {
		_, err := n.Try(n.Request(http.MethodGet, n.base+"/ready/", ""))
		return err == nil
	})

	var err error
	n.grpc, err = grpc.NewClient("passthrough:///"+n.Addr(), grpc.WithTransportCredentials(credentials.NewTLS(n.tlsConfig())))
	n.check(err)
	t.Cleanup(func() { _ = n.grpc.Close() })
	n.log, err = os.Open(filepath.Join(n.Dir, "soak.log"))
	n.check(err)
	t.Cleanup(func() { _ = n.log.Close() })
	return n
}

// suppressRaces leaves them in a bare soak, which so shows whether they still are Caddy's own.
func (s *soak) suppressRaces() testkit.Option {
	if *soakBare {
		return testkit.Env()
	}
	return ignoreCaddysRaces(s.t)
}

// await waits until nothing is amiss, and otherwise ends the test with what is.
func (n *soakNode) await(what string, amiss func() string) {
	n.t.Helper()
	for deadline := time.Now().Add(testkit.Patience); ; time.Sleep(100 * time.Millisecond) {
		late := time.Now().After(deadline) // before the look, which can take long and mend what it lists
		left := amiss()
		if left == "" {
			return
		}
		if late {
			n.t.Fatalf("%s gave up waiting for %s:\n%s\n%s", n.name, what, left, n.profile("goroutine?debug=1"))
		}
	}
}

// hangUp closes the clients' connections, of which one over HTTP/3 may have been lost.
func (n *soakNode) hangUp() {
	for _, l := range n.lanes {
		l.client.CloseIdleConnections()
	}
}

func (n *soakNode) profile(query string) string {
	return n.Admin(http.MethodGet, "/debug/pprof/"+query, "").Body
}

var soakBusyGauge = regexp.MustCompile(`(?m)^caddy_circuit_breaker_(bulkhead_in_flight|bulkhead_queued|idempotency_lingering)\{.*\} [^0].*$`)

// unfinished lists the slots that are taken and the requests that are being served.
func (n *soakNode) unfinished() string {
	busy := soakBusyGauge.FindAllString(n.Admin(http.MethodGet, "/metrics", "").Body, -1)
	if inside := strings.Count(n.stacks(), "caddyhttp.(*Server).ServeHTTP("); inside > 0 {
		busy = append(busy, fmt.Sprint(inside, " requests inside Caddy"))
	}
	return strings.Join(busy, "\n")
}

// wantCleanLog looks for panics that a server has recovered from. The kit finds the others, and races.
func (n *soakNode) wantCleanLog() {
	added, err := io.ReadAll(n.log)
	n.check(err)
	for line := range strings.Lines(string(added)) {
		if strings.Contains(line, "panic") {
			n.t.Fatalf("%s logged: %.8000s", n.name, line)
		}
	}
}

// A soakFootprint is what an instance holds.
type soakFootprint struct{ goroutines, descriptors, heapMiB int }

func (f soakFootprint) String() string {
	return fmt.Sprintf("%d goroutines, %d descriptors and %d MiB of heap", f.goroutines, f.descriptors, f.heapMiB)
}

func (n *soakNode) footprint() soakFootprint {
	n.profile("heap?gc=1") // pools take two collections to empty
	heap, _ := n.memory()
	descriptors, _ := os.ReadDir(fmt.Sprintf("/proc/%d/fd", n.PID())) // none where there is no /proc
	return soakFootprint{n.goroutines(), len(descriptors), heap}
}

var soakUpstreamReader = regexp.MustCompile(`\(\*(persistConn|ClientConn)\)\.readLoop`)

// rest returns to the first config, and closes the connections that are kept for later.
func (n *soakNode) rest() {
	n.MustReload(soakConfig(0, ""))
	n.hangUp()
	n.await("idle connections to upstreams to close", func() string {
		return soakUpstreamReader.FindString(n.stacks())
	})
}

// saveHeap writes a profile, which go test -artifacts keeps.
func (n *soakNode) saveHeap(when string) {
	n.check(os.WriteFile(filepath.Join(n.t.ArtifactDir(), n.name+"-"+when+".pprof"), []byte(n.profile("heap?gc=1")), 0o600))
}

func (n *soakNode) noteFootprint() {
	n.rest()
	n.warmed = n.footprint()
	n.saveHeap("warm")
	n.t.Logf("after warm-up %s has %s", n.name, n.warmed)
}

// wantFootprint checks that the instance holds what it held after warm-up.
func (n *soakNode) wantFootprint() {
	n.rest()
	n.saveHeap("end")
	most := soakFootprint{n.warmed.goroutines + 20, n.warmed.descriptors + 20, n.warmed.heapMiB + 4} // pools grow with the load
	var now soakFootprint
	n.await("its footprint to shrink", func() string {
		if now = n.footprint(); now.goroutines <= most.goroutines && now.descriptors <= most.descriptors && now.heapMiB <= most.heapMiB {
			return ""
		}
		return fmt.Sprintf("it has %s, and had %s after warm-up", now, n.warmed)
	})
	n.t.Logf("at the end %s has %s", n.name, now)
}
