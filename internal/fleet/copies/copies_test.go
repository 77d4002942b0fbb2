package copies

import (
	"bytes"
	"encoding/gob"
	"encoding/hex"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/caddybreaker/caddy-breaker/internal/fleet/link"
	"github.com/caddybreaker/caddy-breaker/internal/stale"
	"github.com/caddybreaker/caddy-breaker/internal/testkit"
)

var shop = routeID("shop", "*")

// newCarrier returns a Carrier of one route, which runs no goroutines.
func newCarrier(t *testing.T, url string) (*Carrier, *stale.Copies) {
	t.Helper()
	l, err := link.New(url, "test")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(l.Close)
	c, copies := New(l), stale.NewCopies()
	c.routes = map[string]Route{shop: {Settings: &stale.Settings{TTL: time.Hour, MaxSize: 64 << 20, MaxBody: 1 << 20}, Copies: copies}}
	return c, copies
}

// copyOf spells out version 1 of a shared copy, which every release has to adopt.
func copyOf(n byte, size int, ttl time.Duration) change {
	type shape struct{ Public bool }
	type terms struct {
		Shape shape
		Life  time.Duration
	}
	url, data := stale.Key{n}, bytes.NewBuffer([]byte{1})
	_ = gob.NewEncoder(data).Encode(struct { // into memory
		URL, Key stale.Key
		Terms    terms
		Body     []byte
	}{url, stale.Key{n, 1}, terms{shape{true}, time.Hour}, make([]byte, size)})
	return change{shop, hex.EncodeToString(url[:]), data.Bytes(), ttl}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestLargeCopiesAreLoadedInSmallReplies(t *testing.T) {
	t.Parallel()
	const count, size = 12, fetchBytes / 2
	// Redis closes a connection whose reply is over the limit.
	server := testkit.StartRedis(t, "--client-output-buffer-limit", "normal", strconv.Itoa(3*fetchBytes), "0", "0")
	c, copies := newCarrier(t, server.URL())
	for n := range byte(count) {
		testkit.Eventually(t, "a put", func() bool { return c.sendChange(copyOf(n, size, time.Hour)) == nil })
	}
	server.Do("HDEL", c.link.Key("copies:"+shop), copyOf(0, 0, 0).url) // as a drop between two calls would
	testkit.Eventually(t, "the load", func() bool { return c.loadRoute(shop) == nil })
	if loaded := copies.Stats().Bytes / size; loaded != count-1 {
		t.Fatalf("%d copies were loaded, want %d", loaded, count-1)
	}
}

func TestExpiredCopiesLeaveNoBodiesBehind(t *testing.T) {
	t.Parallel()
	server := testkit.StartRedis(t)
	c, _ := newCarrier(t, server.URL())
	bodies := c.link.Key("copies:" + shop)
	lasting := copyOf(1, 10, time.Hour)
	must(t, c.sendChange(lasting))
	must(t, c.sendChange(change{route: shop, url: lasting.url}))
	must(t, c.sendChange(copyOf(2, 1000, time.Millisecond)))
	testkit.Eventually(t, "the copy to expire", func() bool { return server.Client.Exists(t.Context(), bodies+":expiry").Val() == 0 })

	must(t, c.sendChange(lasting))
	stored := server.Client.HGetAll(t.Context(), bodies).Val()
	if len(stored) != 2 || stored["size"] != strconv.Itoa(len(stored[lasting.url])) {
		t.Fatalf("Redis holds %.80q", stored)
	}
}

// A message drops a copy if, and only if, it is another instance's drop of that URL on that route.
func FuzzMessage(f *testing.F) {
	kept := copyOf(0xab, 10, time.Hour)
	for _, route := range []string{shop, routeID("other", "*")} {
		for _, sender := range []string{"me", "other"} {
			f.Add(sender + "\n" + route + "\n" + kept.url + "\n")
		}
	}
	f.Add("other\n" + shop + "\n" + kept.url)
	f.Add("other\n" + shop + "\n" + kept.url[:2] + "\n")
	f.Add("other\n" + shop + "\n" + kept.url + "\n\n")
	f.Fuzz(func(t *testing.T, message string) {
		c, copies := newCarrier(t, "redis://127.0.0.1:1")
		c.link.Instance = "me"
		c.receive("other\n" + shop + "\n" + kept.url + "\n" + string(kept.data))
		before := copies.Stats().Bytes
		c.receive(message)

		sender, rest, _ := strings.Cut(message, "\n")
		url, forShop := strings.CutPrefix(rest, shop+"\n")
		isDrop := sender != "me" && forShop && strings.EqualFold(url, kept.url+"\n")
		if after := copies.Stats().Bytes; after < before != isDrop {
			t.Fatalf("%q took the copies from %d bytes to %d", message, before, after)
		}
	})
}
