package link

import (
	"context"
	"errors"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddybreaker/caddy-breaker/internal/testkit"
)

func TestURLTakesOnlyWhatItsErrorNames(t *testing.T) {
	for _, rest := range []string{"?pool_size=-1", "?min_idle_conns=5", "/-1", "/x", "#x", "/2@127.0.0.1"} {
		if _, err := New("redis://127.0.0.1:1"+rest, "test"); !errors.Is(err, errBadURL) {
			t.Errorf("%s gives %v", rest, err)
		}
	}
}

// A listener counts what a Link hears on a channel.
type listener struct {
	*Link
	subscriptions, messages atomic.Int64
}

func newListener(t *testing.T, server *testkit.Redis) *listener {
	t.Helper()
	l, err := New(server.URL(), "test")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(l.Close)
	return &listener{Link: l}
}

func (l *listener) start(t *testing.T) {
	go l.Listen(t.Context(), "news", func() { l.subscriptions.Add(1) }, func(string) { l.messages.Add(1) })
}

func (l *listener) awaitSubscription(t *testing.T, n int64) {
	t.Helper()
	testkit.Eventually(t, "a subscription", func() bool { return l.subscriptions.Load() >= n })
}

func (l *listener) wantToHear(t *testing.T, server *testkit.Redis) {
	t.Helper()
	heard := l.messages.Load()
	testkit.Eventually(t, "a message", func() bool {
		server.Do("PUBLISH", l.Channel("news"), "hello")
		return l.messages.Load() > heard
	})
}

func TestRejectedSubscriptionIsAskedForAgain(t *testing.T) {
	t.Parallel()
	server := testkit.StartRedis(t)
	server.Do("ACL", "SETUSER", "default", "resetchannels")
	l := newListener(t, server)
	l.start(t)
	testkit.Eventually(t, "the rejection", func() bool { return len(server.Client.ACLLog(t.Context(), 1).Val()) > 0 })
	server.Do("ACL", "SETUSER", "default", "allchannels")
	l.wantToHear(t, server)
}

func TestLostSubscriptionIsReplacedAndAnIdleOneIsNot(t *testing.T) {
	t.Parallel()
	server := testkit.StartRedis(t)
	relay, l, idle := testkit.NewRelay(t, server.Addr), newListener(t, server), newListener(t, server)
	idle.start(t)
	idle.awaitSubscription(t, 1)
	time.Sleep(Timeout) // so that it would be replaced first
	var dials atomic.Int64
	l.client.Options().Dialer = func(ctx context.Context, network, addr string) (net.Conn, error) {
		if dials.Add(1) == 1 {
			addr = relay.Addr
		}
		return new(net.Dialer).DialContext(ctx, network, addr)
	}
	l.start(t)
	l.awaitSubscription(t, 1)
	relay.Cut()
	l.awaitSubscription(t, 2)
	l.wantToHear(t, server)
	if n := idle.subscriptions.Load(); n != 1 {
		t.Fatalf("the idle one has subscribed %d times", n)
	}
}
