package stale

import (
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"time"
	"weak"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddybreaker/caddy-breaker/internal/attempt"
)

// An instance is the layer between a scripted upstream and a fleet that takes notes.
type instance struct {
	*Copies
	settings      Settings
	control, body string // the upstream's next answer; no body for an outage
	header        http.Header
	delay         time.Duration
	puts          [][]byte
	drops         []Key
}

func newInstance() *instance {
	i := &instance{Copies: NewCopies(), control: "public"}
	i.settings = Settings{TTL: time.Hour, MaxSize: 1 << 20, MaxBody: 1 << 18, Judge: new(attempt.Judge), Shared: i}
	return i
}

func (i *instance) Put(_ Key, data []byte, _ time.Duration) { i.puts = append(i.puts, data) }

func (i *instance) Drop(key Key) { i.drops = append(i.drops, key) }

func (i *instance) Serve(x *attempt.Exchange) *attempt.Outcome {
	if i.body == "" {
		return &attempt.Outcome{Kind: attempt.Unreachable}
	}
	time.Sleep(i.delay)
	o := &attempt.Outcome{Status: http.StatusOK}
	x.W.Header().Set("Cache-Control", i.control)
	maps.Copy(x.W.Header(), i.header)
	for _, watcher := range x.Watchers {
		watcher.Committed(o)
	}
	x.W.WriteHeader(o.Status)
	io.Copy(x.W, strings.NewReader(i.body))
	return o
}

var idleProxy = attempt.NewProxy(&reverseproxy.Handler{LoadBalancing: new(reverseproxy.LoadBalancing)})

// call returns what the client gets when the upstream's answer is body.
func (i *instance) call(method, target, body string) string {
	return i.do(httptest.NewRequest(method, target, nil), body).Body.String()
}

func (i *instance) do(r *http.Request, body string) *httptest.ResponseRecorder {
	i.body = body
	w := httptest.NewRecorder()
	x := idleProxy.NewExchange(w, caddyhttp.PrepareRequest(r, caddy.NewReplacer(), w, nil), nil, 0)
	defer x.Close()
	_ = x.Deliver(Layer(&i.settings, i.Copies, i).Serve(x))
	return w
}

func (i *instance) wantCopy(t *testing.T, target, want string) {
	t.Helper()
	if got := i.call("GET", target, ""); got != want {
		t.Fatalf("the copy of %s is %.20q, want %.20q", target, got, want)
	}
}

func TestPublicCopiesAndTheirDropsReachAnotherInstance(t *testing.T) {
	a, b := newInstance(), newInstance()
	a.call("GET", "/", "good")
	b.Adopt(&b.settings, a.puts[0], 0)
	b.wantCopy(t, "/", "good")

	b.call("PUT", "/", "done")
	b.call("PUT", "/", "done")
	b.call("PUT", "/unshared", "done")
	if len(b.drops) != 1 || len(b.puts) != 0 {
		t.Fatalf("%d drops and %d puts, want one drop", len(b.drops), len(b.puts))
	}
	a.Forget(b.drops[0])
	a.wantCopy(t, "/", "")
	b.Adopt(&b.settings, a.puts[0], time.Minute)
	b.wantCopy(t, "/", "")
	if stats := b.Stats(); stats.Hits != 1 || stats.Misses != 1 || len(a.drops) != 0 {
		t.Errorf("stats are %+v, and Forget made %d drops", stats, len(a.drops))
	}
}

func TestPrivateCopiesStayHome(t *testing.T) {
	a := newInstance()
	a.control = `max-age=60, note="a, public, b"`
	a.call("GET", "/", "mine")
	a.wantCopy(t, "/", "mine")
	a.call("DELETE", "/", "done")
	if len(a.puts)+len(a.drops) > 0 {
		t.Errorf("%d puts and %d drops, want none", len(a.puts), len(a.drops))
	}
}

func TestTheSameAnswerRightAfterADropIsKeptAgain(t *testing.T) {
	a := newInstance()
	for _, method := range []string{"GET", "PUT", "GET"} {
		time.Sleep(time.Millisecond) // well within renewal
		a.call(method, "/", "good")
	}
	a.wantCopy(t, "/", "good")
}

func TestAdoptIgnoresWhatItCannotUse(t *testing.T) {
	a, b := newInstance(), newInstance()
	a.call("GET", "/", "good")
	data := a.puts[0]
	for end := range data {
		b.Adopt(&b.settings, data[:end], 0)
	}
	b.Adopt(&b.settings, append([]byte{version + 1}, data[1:]...), 0)
	b.Adopt(&b.settings, data, 2*time.Hour)
	b.Adopt(&Settings{TTL: time.Hour, MaxSize: 1 << 20, MaxBody: 3}, data, 0)
	b.wantCopy(t, "/", "")

	b.call("GET", "/", "newer")
	b.Adopt(&b.settings, data, time.Minute)
	b.wantCopy(t, "/", "newer")
}

func TestAgeCountsTheWaitForTheAnswer(t *testing.T) {
	a := newInstance()
	a.delay, a.control = time.Second, "s-maxage=1"
	a.call("GET", "/brief", "good")
	a.wantCopy(t, "/brief", "")
	a.control, a.header = "public", http.Header{"Age": {"100"}}
	a.call("GET", "/", "good")
	if age, _ := strconv.Atoi(a.do(requestWith(nil), "").Header().Get("Age")); age < 101 {
		t.Errorf("the age is %d, want at least 101", age)
	}
}

func TestSharingIsBounded(t *testing.T) {
	a, began := newInstance(), time.Now()
	for n := range 500 {
		a.call("GET", "/hot", strconv.Itoa(n))
		a.call("PUT", "/hot", "done")
	}
	if most := 1 + int(time.Since(began)/shareInterval); len(a.puts) > most || len(a.drops) > most {
		t.Errorf("one URL made %d puts and %d drops, want at most %d of each", len(a.puts), len(a.drops), most)
	}
	for n := range 2000 {
		a.call("GET", "/"+strconv.Itoa(n), "good")
	}
	if most := maxShares * (1 + time.Since(began).Seconds()); float64(len(a.puts)) > most+1 {
		t.Errorf("%d puts, want at most %.0f", len(a.puts), most)
	}
}

func TestALargeChangingBodyCatchesUp(t *testing.T) {
	a, padding := newInstance(), strings.Repeat("x", 2*largeBody)
	for n := range 4 * lookBurst {
		a.call("GET", "/", padding+strconv.Itoa(n))
	}
	time.Sleep(lookInterval)
	a.call("GET", "/", padding+"last")
	a.wantCopy(t, "/", padding+"last")
}

func TestCopiesStayWithinMaxSizeAndGoWhenDropped(t *testing.T) {
	a := newInstance()
	for n := range 300 {
		a.call("GET", "/"+strconv.Itoa(n), strings.Repeat("x", 1+n*1000))
		if bytes := a.Stats().Bytes; bytes == 0 || bytes > uint64(a.settings.MaxSize) {
			t.Fatalf("%d bytes after %d URLs", bytes, n+1)
		}
	}
	if left := a.store.Load().recording.Load(); left != 0 {
		t.Errorf("%d bytes are still set aside for recordings", left)
	}
	store := weak.Make(a.store.Load())
	runtime.GC()
	runtime.GC()
	if store.Value() != nil {
		t.Error("the store outlives its last user")
	}
}
