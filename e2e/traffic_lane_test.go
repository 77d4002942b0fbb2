package e2e

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"net/http/fcgi"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/quic-go/quic-go"
	"github.com/quic-go/quic-go/http3"

	"github.com/caddybreaker/caddy-breaker/internal/api"
	"github.com/caddybreaker/caddy-breaker/internal/testkit"
)

// A wire is the protocol between a client and Caddy.
type wire string

const (
	wireH1    wire = "h1"
	wireH1TLS wire = "h1-tls"
	wireH2    wire = "h2"
	wireH3    wire = "h3"
)

// A hop is the protocol between Caddy and an upstream.
type hop string

const (
	hopH1      hop = "h1"
	hopH2C     hop = "h2c"
	hopTLS     hop = "tls"
	hopFastCGI hop = "fastcgi"
)

// tripAtOnce makes any failure show as an open circuit that stays open.
const tripAtOnce = "threshold 1; cooldown 1h"

// laneSpec describes a site with one guarded proxy. In its Caddyfile
// fragments, "; " stands for a line break.
type laneSpec struct {
	wire    wire   // h1 if empty
	hop     hop    // h1 if empty
	breaker string // the directive's options
	proxy   string // the proxy's options
	site    string // further directives
	options []testkit.Option
}

func (s laneSpec) String() string {
	return fmt.Sprintf("%s to %s", cmp.Or(s.wire, wireH1), cmp.Or(s.hop, hopH1))
}

// A lane is a running laneSpec, with a client that speaks its wire.
//
// Paths under /eager/ have a circuit of their own with the same options and no
// cooldown, so that a test of probes waits for no clock.
type lane struct {
	*testkit.Caddy
	t      *testing.T
	spec   laneSpec
	up     *testkit.Upstream
	base   string
	client *http.Client
	serial *atomic.Int64
}

func startLane(t *testing.T, spec laneSpec) *lane {
	t.Helper()
	l := &lane{t: t, spec: spec, up: testkit.NewUpstream(t, "up"), serial: new(atomic.Int64)}
	l.spec.wire = cmp.Or(spec.wire, wireH1)
	options := append([]testkit.Option{l.up, testkit.Var("backend", l.serveHop()), ignoreCaddysRaces(t)}, spec.options...)
	l.Caddy = testkit.Start(t, l.config(), options...)
	if err := os.WriteFile(filepath.Join(l.Dir, "index.php"), nil, 0o600); err != nil {
		t.Fatal(err)
	}
	l.base = l.Expand(l.address())
	l.client = &http.Client{Transport: l.transport()}
	t.Cleanup(l.client.CloseIdleConnections)
	testkit.Eventually(t, "the site's certificate", func() bool {
		_, err := l.send(l.request(http.MethodGet, "/ready", nil)).result()
		return err == nil
	})
	return l
}

// caddysRaces are data races that Caddy has with or without this module.
const caddysRaces = `
# An upload outlives its answer.
race_top:caddyhttp.(*lengthReader).Read
race_top:reverseproxy.(*bodyNopCloserIfNotRead).Read
# The transport writes a request's headers while its empty body publishes the trailers.
race:net/http.(*transferWriter).probeRequestBody
# A reload says goodbye on a WebSocket that is in use.
race:reverseproxy.writeCloseControl
`

// ignoreCaddysRaces hides caddysRaces. Any other still fails the test.
func ignoreCaddysRaces(t *testing.T) testkit.Option {
	t.Helper()
	path := filepath.Join(t.TempDir(), "races")
	if err := os.WriteFile(path, []byte(caddysRaces), 0o600); err != nil {
		t.Fatal(err)
	}
	return testkit.Env(fmt.Sprintf("GORACE=atexit_sleep_ms=0 suppressions=%q", path))
}

// eachLane runs a test on every pairing of wire and hop.
func eachLane(t *testing.T, spec laneSpec, wires []wire, hops []hop, test func(*testing.T, *lane)) {
	t.Helper()
	for _, spec.wire = range wires {
		for _, spec.hop = range hops {
			variant := spec
			t.Run(variant.String(), func(t *testing.T) {
				t.Parallel()
				test(t, startLane(t, variant))
			})
		}
	}
}

var (
	everyWire = []wire{wireH1, wireH2, wireH3}
	httpHops  = []hop{hopH1, hopH2C}
	everyHop  = []hop{hopH1, hopH2C, hopFastCGI}
)

// eachHop runs a test with an HTTP/1.1 client on every kind of upstream.
func eachHop(t *testing.T, spec laneSpec, test func(*testing.T, *lane)) {
	t.Helper()
	eachLane(t, spec, []wire{wireH1}, everyHop, test)
}

// eachWire runs a test with every kind of client on an HTTP/1.1 upstream.
func eachWire(t *testing.T, spec laneSpec, test func(*testing.T, *lane)) {
	t.Helper()
	eachLane(t, spec, everyWire, []hop{hopH1}, test)
}

// run is t.Run for cases that share the lane. Each starts with fresh circuits.
func (l *lane) run(name string, test func(*testing.T, *lane)) {
	l.t.Run(name, func(t *testing.T) {
		l.Reset(`{"all":true}`)
		l.up.SetStatus(http.StatusOK)
		sub := *l
		sub.t = t
		test(t, &sub)
	})
}

func (l *lane) address() string {
	if l.spec.wire == wireH1 {
		return "http://127.0.0.1:$port"
	}
	return "https://localhost:$port"
}

func (l *lane) config() string {
	directive := "reverse_proxy"
	if l.spec.hop == hopFastCGI {
		directive = "php_fastcgi"
	}
	proxy := l.spec.proxy
	if l.spec.hop == hopTLS {
		proxy += "; transport http {; tls_insecure_skip_verify; }"
	}
	return strings.ReplaceAll(fmt.Sprintf(`%s {
		log
		@untracked header !X-Serial
		log_skip @untracked
		respond /ready 204
		circuit_breaker {; %[2]s; }
		circuit_breaker /eager/* {; %[2]s; cooldown 0s; }
		%s $backend {; %s; }
		%s
	}`, l.address(), l.spec.breaker, directive, proxy, l.spec.site), "; ", "\n")
}

// reload changes the directive's options.
func (l *lane) reload(breaker string) {
	l.t.Helper()
	l.spec.breaker = breaker
	l.MustReload(l.config())
	l.client.CloseIdleConnections() // the old server is closing them
}

// serveHop returns the address at which the upstream speaks the lane's hop.
func (l *lane) serveHop() string {
	switch l.spec.hop {
	case hopH2C:
		return "h2c://" + l.up.Addr
	case hopTLS:
		server := httptest.NewUnstartedServer(l.up)
		server.EnableHTTP2 = true
		server.StartTLS()
		l.t.Cleanup(server.Close)
		return server.URL
	case hopFastCGI:
		listener := loopbackListener(l.t)
		ctx := l.t.Context() // fcgi never cancels a request by itself
		go func() {
			_ = fcgi.Serve(listener, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				if r.ContentLength <= 0 {
					r.Body = http.NoBody // fcgi shares one empty reader, and reading it races
				}
				l.up.ServeHTTP(w, r.WithContext(ctx))
			}))
		}()
		return listener.Addr().String()
	default:
		return l.up.Addr
	}
}

func loopbackListener(t *testing.T) net.Listener {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = listener.Close() })
	return listener
}

func (l *lane) tlsConfig() *tls.Config {
	return &tls.Config{InsecureSkipVerify: true, ServerName: "localhost"}
}

func (l *lane) transport() http.RoundTripper {
	addr := l.Addr()
	if l.spec.wire == wireH3 {
		transport := &http3.Transport{
			TLSClientConfig:    l.tlsConfig(),
			DisableCompression: true,
			Dial: func(ctx context.Context, _ string, tlsConfig *tls.Config, config *quic.Config) (*quic.Conn, error) {
				return quic.DialAddr(ctx, addr, tlsConfig, config)
			},
		}
		l.t.Cleanup(func() { _ = transport.Close() })
		return transport
	}
	transport := &http.Transport{
		TLSClientConfig:       l.tlsConfig(),
		DisableCompression:    true,
		MaxIdleConnsPerHost:   256,
		ExpectContinueTimeout: testkit.Patience,
		Protocols:             new(http.Protocols),
		DialContext: func(ctx context.Context, network, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, network, addr)
		},
	}
	transport.Protocols.SetHTTP1(l.spec.wire != wireH2)
	transport.Protocols.SetHTTP2(l.spec.wire == wireH2)
	return transport
}

// circuitFor returns the route's own circuit for a request to path.
func (l *lane) circuitFor(path string) api.Circuit {
	l.t.Helper()
	for _, circuit := range l.Circuits("key=") {
		if strings.HasPrefix(circuit.Route, "/eager/") == strings.HasPrefix(path, "/eager/") {
			return circuit
		}
	}
	l.t.Fatalf("no circuit guards %s", path)
	return api.Circuit{}
}

// wantCircuit checks the circuit that guards path.
func (l *lane) wantCircuit(path, state string, failures int) {
	l.t.Helper()
	if got := l.circuitFor(path); got.State != state || got.Failures != failures {
		l.t.Fatalf("the circuit is %s with %d failures (last: %q), want %s with %d",
			got.State, got.Failures, got.LastFailure, state, failures)
	}
}

// awaitState waits until the circuit that guards path is in that state.
func (l *lane) awaitState(path, state string) {
	l.t.Helper()
	testkit.Eventually(l.t, "the circuit to be "+state, func() bool { return l.circuitFor(path).State == state })
}

// halfOpen makes the next request under /eager/ a probe. It needs threshold 1.
func (l *lane) halfOpen() {
	l.t.Helper()
	l.up.SetStatus(http.StatusServiceUnavailable)
	l.get("/eager/")
	l.up.SetStatus(http.StatusOK)
	l.wantCircuit("/eager/", "half_open", 1)
}

// awaitHits waits until n requests have reached the upstream.
func (l *lane) awaitHits(n int) {
	l.t.Helper()
	testkit.Eventually(l.t, fmt.Sprint(n, " requests at the upstream"), func() bool { return l.up.Hits() >= n })
}

// wantHits checks how many requests reach the upstream during send.
func (l *lane) wantHits(want int, send func()) {
	l.t.Helper()
	before := l.up.Hits()
	send()
	if got := l.up.Hits() - before; got != want {
		l.t.Fatalf("the upstream got %d requests, want %d", got, want)
	}
}

func (l *lane) stacks() string {
	return l.Admin(http.MethodGet, "/debug/pprof/goroutine?debug=2", "").Body
}

func (l *lane) goroutines() int { return strings.Count(l.stacks(), "\n\ngoroutine ") + 1 }

// awaitInside waits until Caddy is serving exactly n requests, queued ones included.
func (l *lane) awaitInside(n int) {
	l.t.Helper()
	testkit.Eventually(l.t, fmt.Sprint(n, " requests inside Caddy"), func() bool {
		return strings.Count(l.stacks(), "caddyhttp.(*Server).ServeHTTP(") == n
	})
}

// memory returns Caddy's live heap and the most heap it has ever had, in MiB.
func (l *lane) memory() (live, peak int) {
	l.t.Helper()
	l.Admin(http.MethodGet, "/debug/pprof/heap?gc=1", "")
	var vars struct {
		Memstats struct{ HeapAlloc, HeapSys int }
	}
	if err := json.Unmarshal([]byte(l.Admin(http.MethodGet, "/debug/vars", "").Body), &vars); err != nil {
		l.t.Fatal(err)
	}
	return vars.Memstats.HeapAlloc >> 20, vars.Memstats.HeapSys >> 20
}
