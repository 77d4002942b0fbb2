package e2e

import (
	"context"
	"net/http"
	"os"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/caddybreaker/caddy-breaker/internal/testkit"
)

// fleetSite is one proxy under the breaker "shop".
func fleetSite(options string) string {
	return ":$port {\ncircuit_breaker shop {\n" + options + "\n}\nreverse_proxy $api\n}"
}

func inFleet(url string) testkit.Option {
	return testkit.Global("circuit_breaker {\nredis " + url + "\n}")
}

func awaitRedis(t *testing.T, state string, members ...*testkit.Caddy) {
	t.Helper()
	for _, c := range members {
		testkit.Eventually(t, "redis to be "+state, func() bool {
			return strings.Contains(c.Admin("GET", "/circuit_breaker/circuits", "").Body, `"redis":"`+state+`"`)
		})
	}
}

func joinFleet(t *testing.T, url, config string, options ...testkit.Option) *testkit.Caddy {
	t.Helper()
	c := testkit.Start(t, config, append(options, inFleet(url))...)
	awaitRedis(t, "up", c)
	return c
}

// trio is three Caddy processes on one Redis, in front of one upstream.
type trio struct {
	redis   *testkit.Redis
	api     *testkit.Upstream
	a, b, c *testkit.Caddy
	all     []*testkit.Caddy
}

func startTrio(t *testing.T, options string, redisArgs ...string) *trio {
	t.Helper()
	f := &trio{redis: testkit.StartRedis(t, redisArgs...), api: testkit.NewUpstream(t, "api")}
	for range 3 {
		f.all = append(f.all, joinFleet(t, f.redis.URL(), fleetSite(options), f.api))
	}
	f.a, f.b, f.c = f.all[0], f.all[1], f.all[2]
	return f
}

func awaitAll(members []*testkit.Caddy, query, state string) {
	for _, c := range members {
		c.WaitState(query, state)
	}
}

// fleetTraffic has each member get a request every few milliseconds, with its
// index in X-Member, until stop is called. Each result goes to seen, if not nil.
func fleetTraffic(t *testing.T, members []*testkit.Caddy, target string, seen func(testkit.Response, error)) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var senders sync.WaitGroup
	for i, c := range members {
		request := c.Request("GET", target, "", "X-Member: "+strconv.Itoa(i))
		senders.Go(func() {
			for ; ctx.Err() == nil; time.Sleep(10 * time.Millisecond) {
				if resp, err := c.Try(request.Clone(ctx)); seen != nil && ctx.Err() == nil {
					seen(resp, err)
				}
			}
		})
	}
	stop = func() {
		cancel()
		senders.Wait()
	}
	t.Cleanup(stop)
	return stop
}

func wantOK(t *testing.T) func(testkit.Response, error) {
	return func(resp testkit.Response, err error) {
		if err != nil || resp.Status != http.StatusOK {
			t.Errorf("a healthy request got %s (%v)", resp, err)
		}
	}
}

func TestFleetSharesTripsResetsAndHolds(t *testing.T) {
	t.Parallel()
	f := startTrio(t, "threshold 2\ncooldown 1h\nkey header X-Tenant")

	// Failures are counted by each instance alone.
	f.b.Admitted(1, "/?status=503")
	f.a.Trip(2, "/?status=503")
	awaitAll(f.all, "key=", "open")
	f.c.WantRefused("/")
	if row := f.c.Circuit("key="); row.LastFailure != "status 503" || row.NextProbeAt.Sub(f.a.Circuit("key=").NextProbeAt).Abs() > time.Minute {
		t.Fatalf("the adopted circuit is %+v", row)
	}
	if opened := f.c.Logged("circuit_opened"); len(opened) != 1 || !strings.HasPrefix(opened[0].Cause, "on ") {
		t.Fatalf("the adoption was logged as %+v", opened)
	}

	const odd = `X-Tenant: a:b *{c}" 1`
	f.b.Trip(2, "/?status=503", odd)
	f.b.Trip(2, "/?status=503", "X-Tenant: other")
	awaitAll(f.all, "key=other", "open")
	testkit.Eventually(t, "three open circuits", func() bool { return len(f.a.Circuits("state=open")) == 3 })
	f.a.WantRefused("/", odd)
	f.a.WantBody("api", "/", "X-Tenant: a:b")

	f.c.Reset(`{"key":""}`)
	awaitAll(f.all, "key=", "closed")
	f.a.WantRefused("/", "X-Tenant: other")
	f.b.Trip(2, "/?status=503")
	awaitAll(f.all, "key=", "open")

	f.a.Admin("POST", "/circuit_breaker/open", `{"key":"held","for":"1h"}`)
	awaitAll(f.all, "key=held", "open")
	f.c.WantRefused("/", "X-Tenant: held")

	// One that joins takes it all, but not the reset of long ago.
	late := joinFleet(t, f.redis.URL(), fleetSite("threshold 2\ncooldown 1h\nkey header X-Tenant"), f.api)
	testkit.Eventually(t, "four open circuits", func() bool { return len(late.Circuits("state=open")) == 4 })
	wantKeysToExpire(t, f.redis)

	late.Reset(`{"breaker":"shop"}`)
	for _, c := range f.all {
		testkit.Eventually(t, "no open circuit", func() bool { return len(c.Circuits("state=open")) == 0 })
	}
	if metrics := f.a.Admin("GET", "/metrics", "").Body; !strings.Contains(metrics, "\ncaddy_circuit_breaker_redis_up 1\n") {
		t.Fatal("redis_up is not 1")
	}
}

func TestFleetSharesAndReplaysOnAFullRedis(t *testing.T) {
	t.Parallel()
	f := startTrio(t, "threshold 1\ncooldown 1h\nkey header X-Tenant\nidempotency")
	pay := func(c *testkit.Caddy, key string) testkit.Response {
		return c.Do(c.Request("POST", "/", "", "Host: shop.localhost", "Idempotency-Key: "+key))
	}
	pay(f.a, "paid")
	f.redis.Do("CONFIG", "SET", "maxmemory", "1")

	f.a.Trip(1, "/?status=503", "X-Tenant: sick")
	awaitAll(f.all, "key=sick", "open")
	f.a.Admin("POST", "/circuit_breaker/open", `{"key":"held"}`)
	awaitAll(f.all, "key=held", "open")
	if replay, refused := pay(f.a, "paid"), pay(f.a, "new"); !wasReplayed(replay) || refused.Status != http.StatusServiceUnavailable {
		t.Errorf("a duplicate got %s, and a new key %s", replay, refused)
	}

	f.redis.Do("FLUSHALL")
	f.b.Trip(1, "/?status=503", "X-Tenant: later")
	awaitAll(f.all, "key=later", "open")
}

func wantKeysToExpire(t *testing.T, redis *testkit.Redis) {
	t.Helper()
	keys := redis.Client.Keys(t.Context(), "*").Val()
	if len(keys) == 0 {
		t.Fatal("Redis is empty")
	}
	for _, key := range keys {
		lasting := redis.Client.PTTL(t.Context(), key).Val() == -1
		if !strings.HasPrefix(key, "caddy-breaker:v1:") || lasting != (key == "caddy-breaker:v1:holds") {
			t.Errorf("key %s, without expiry: %t", key, lasting)
		}
	}
}

func TestFleetSharesABrokenPage(t *testing.T) {
	t.Parallel()
	f := startTrio(t, "cooldown 1h")
	f.a.Trip(5, "/broken?status=500")
	awaitAll(f.all, "key=GET+/broken", "open")
	f.b.WantRefused("/broken")
	f.b.WantBody("api", "/fine")
}

func TestFleetPageThatIsBrokenOnOneInstanceServesOnTheOthers(t *testing.T) {
	t.Parallel()
	f := startTrio(t, "cooldown 1h")
	f.b.WantBody("api", "/page")
	fleetTraffic(t, []*testkit.Caddy{f.b}, "/page", wantOK(t))
	f.a.Trip(5, "/page?status=500")
	// The hold is behind the trip on its way.
	f.a.Admin("POST", "/circuit_breaker/open", `{"key":"marker"}`)
	f.b.WaitState("key=marker", "open")
	f.b.WantBody("api", "/page")
	f.a.WantRefused("/page")
}

func TestFleetProbesOncePerCooldown(t *testing.T) {
	t.Parallel()
	const cooldown, cooldowns = 200 * time.Millisecond, 50
	f := startTrio(t, "threshold 1\ncooldown "+cooldown.String())
	f.a.Admitted(1, "/?status=503")
	for _, c := range f.all {
		testkit.Eventually(t, "the trip", func() bool { return c.Circuit("key=").State != "closed" })
	}

	type probe struct {
		at     time.Time
		member string
	}
	probes := make(chan probe, 100*cooldowns)
	f.api.Handle(func(w http.ResponseWriter, r *http.Request) {
		probes <- probe{time.Now(), r.Header.Get("X-Member")}
		w.WriteHeader(http.StatusServiceUnavailable)
	})
	fleetTraffic(t, f.all, "/", nil)
	next := func() probe {
		testkit.Eventually(t, "a probe", func() bool { return len(probes) > 0 })
		return <-probes
	}
	for range len(f.all) { // each may take its first request for sparse traffic
		next()
	}
	last, repeats := next(), 0
	for i := range cooldowns {
		p := next()
		if gap := p.at.Sub(last.at); gap < cooldown/2 {
			t.Fatalf("probe %d, by member %s, came %v after that of member %s", i, p.member, gap, last.member)
		}
		if p.member == last.member {
			repeats++
		}
		last = p
	}
	if repeats > cooldowns/4 {
		t.Errorf("%d of %d probes were by the instance that had just failed one", repeats, cooldowns)
	}

	f.api.SetStatus(http.StatusOK)
	awaitAll(f.all, "key=", "closed")
}

func TestFleetClosesIdleInstancesOnASparseProbe(t *testing.T) {
	t.Parallel()
	f := startTrio(t, "threshold 1\ncooldown 200ms")
	f.a.Admitted(1, "/?status=503")
	awaitAll(f.all, "key=", "half_open")
	// No instance gets a second request while a turn won by its first still lasts.
	for i := 0; ; i++ {
		if time.Sleep(time.Second); !f.all[i%3].Get("/").Refused() {
			break
		} else if i == 10 {
			t.Fatal("no request became the probe")
		}
	}
	awaitAll(f.all, "key=", "closed")
}

func TestFleetInstanceThatStartsMidOutageSendsNothing(t *testing.T) {
	t.Parallel()
	f := startTrio(t, "threshold 5\ncooldown 1h")
	f.c.Kill()
	f.a.Trip(5, "/?status=503")
	before := f.b.WaitState("key=", "open")

	fleetTraffic(t, []*testkit.Caddy{f.c, f.c, f.c, f.c}, "/?status=503", nil)
	f.c.Restart()
	testkit.Eventually(t, "refusals", func() bool { return f.c.Circuit("key=").Refused > 20 })
	if after := f.b.Circuit("key="); f.api.Hits() != 5 || !after.NextProbeAt.Equal(before.NextProbeAt) {
		t.Fatalf("the upstream has had %d requests, and the circuit went from %+v to %+v", f.api.Hits(), before, after)
	}
}

func TestFleetInstanceThatAloneFailsCutsOffOnlyItself(t *testing.T) {
	t.Parallel()
	const options = "threshold 2\ncooldown 1s"
	f := startTrio(t, options)
	path := testkit.NewUpstream(t, "api")
	path.Stop()
	bad := joinFleet(t, f.redis.URL(), fleetSite(options), path)

	f.a.WantBody("api", "/")
	f.b.WantBody("api", "/")
	fleetTraffic(t, f.all[:2], "/", wantOK(t))
	fleetTraffic(t, []*testkit.Caddy{bad}, "/", nil)
	testkit.Eventually(t, "it to probe for itself", func() bool { return len(bad.Logged("circuit_half_opened")) >= 4 })
	// The idle instance may have believed it for a moment.
	f.c.WaitState("key=", "closed")
	if closed := bad.Logged("circuit_closed"); len(closed) > 0 {
		t.Fatalf("it flapped: %+v", closed)
	}

	path.Start()
	bad.WaitState("key=", "closed")
}

func TestFleetOutlivesTheHolderOfTheProbe(t *testing.T) {
	t.Parallel()
	for name, harm := range map[string]func(*testing.T, *testkit.Caddy) (undo func()){
		"killed": func(_ *testing.T, c *testkit.Caddy) func() { c.Kill(); return c.Restart },
		"frozen": func(t *testing.T, c *testkit.Caddy) func() { return testkit.Freeze(t, c.PID()) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := startTrio(t, "threshold 1\ncooldown 200ms")
			f.b.Admitted(1, "/?status=503")
			awaitAll(f.all, "key=", "half_open")
			probe := f.api.HoldNext()
			stop := fleetTraffic(t, f.all[:1], "/?status=503", nil)
			probe.Wait()
			testkit.Eventually(t, "the turn to be known", func() bool {
				return strings.Contains(f.redis.Client.ZRange(t.Context(), "caddy-breaker:v1:log", 0, -1).String(), `"holder"`)
			})

			time.Sleep(500 * time.Millisecond) // for the others to read it
			fleetTraffic(t, f.all[1:], "/", nil)
			time.Sleep(2500 * time.Millisecond) // longer than a turn that isn't renewed
			if f.api.Hits() != 2 {
				t.Fatalf("%d requests reached the upstream beside a live probe", f.api.Hits()-2)
			}

			undo := harm(t, f.a)
			awaitAll(f.all[1:], "key=", "closed")
			probe.Release()
			undo()
			fleetTraffic(t, f.all[1:], "/", wantOK(t)) // its late verdict opens nothing
			time.Sleep(500 * time.Millisecond)
			stop()
			fleetTraffic(t, f.all[:1], "/", nil)
			f.a.WaitState("key=", "closed")
		})
	}
}

func TestFleetKeepsShadowsAndPrefixesApart(t *testing.T) {
	t.Parallel()
	const options = "threshold 1\ncooldown 1h\n"
	redis, api := testkit.StartRedis(t), testkit.NewUpstream(t, "api")
	shadow := joinFleet(t, redis.URL(), fleetSite(options+"shadow"), api)
	enforcing := joinFleet(t, redis.URL(), fleetSite(options), api)
	foreign := joinFleet(t, redis.URL()+"\nprefix other", fleetSite(options), api)

	foreign.Trip(1, "/?status=503")
	shadow.Admitted(2, "/?status=503")
	shadow.WaitState("key=", "open")
	// The hold is behind the trip on its way.
	shadow.Admin("POST", "/circuit_breaker/open", `{"key":"marker"}`)
	enforcing.WaitState("key=marker", "open")
	enforcing.WantBody("api", "/")
	foreign.WantCircuits("state=open", "shop|*|")
}

func TestFleetSharesPublicStaleCopies(t *testing.T) {
	t.Parallel()
	const options = "threshold 1000\nstale"
	const public, private, host = "/a?header=Cache-Control:public", "/b", "Host: shop.localhost"
	f := startTrio(t, options)
	serves := func(c *testkit.Caddy, target string) bool { return c.Get(target, host).Status == http.StatusOK }

	f.a.WantBody("api", private, host)
	f.a.WantBody("api", public, host)
	f.api.Stop()
	testkit.Eventually(t, "the copy to arrive", func() bool { return serves(f.b, public) })
	if !serves(f.a, private) || serves(f.b, private) {
		t.Fatal("a private copy has to serve on its own instance and no other")
	}
	f.c.Restart()
	testkit.Eventually(t, "a new instance to fetch the copy", func() bool { return serves(f.c, public) })
	wantKeysToExpire(t, f.redis)

	f.api.Start()
	f.b.Do(f.b.Request("DELETE", public, "", host))
	f.api.Stop()
	for _, c := range f.all {
		testkit.Eventually(t, "the copy to be dropped", func() bool { return !serves(c, public) })
	}
}

func TestFleetExampleRunsAsItIs(t *testing.T) {
	t.Parallel()
	redis, upstreamPort := testkit.StartRedis(t), strconv.Itoa(testkit.Port(t))
	sitesOf := func(name string) string {
		text, err := os.ReadFile("../examples/" + name)
		if err != nil {
			t.Fatal(err)
		}
		_, sites, _ := strings.Cut(string(text), "\n}\n") // after the global options
		return strings.NewReplacer("{$PORT:8181}", "$port", "8180", upstreamPort).Replace(sites)
	}
	upstream := testkit.Start(t, sitesOf("fleet-upstream.Caddyfile"))
	a, b := joinFleet(t, redis.URL(), sitesOf("fleet.Caddyfile")), joinFleet(t, redis.URL(), sitesOf("fleet.Caddyfile"))
	a.Trip(3, "/")
	b.WaitState("key=", "open")
	b.Reset(`{"all":true}`)
	a.WaitState("key=", "closed")
	a.WantBody("200 from upstream\n", "/?ok=1")

	whole, err := os.ReadFile("../examples/fleet.Caddyfile")
	if err != nil {
		t.Fatal(err)
	}
	if out, err := validateCaddyfile(t, upstream, string(whole)); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
}
