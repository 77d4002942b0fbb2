// Package copies carries public stale copies between instances. Each is pushed to
// all of them, and kept in Redis for those that join later.
package copies

import (
	"context"
	"crypto/sha256"
	_ "embed"
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/caddybreaker/caddy-breaker/internal/fleet/link"
	"github.com/caddybreaker/caddy-breaker/internal/stale"
)

const (
	channel = "copies"
	// Beyond these, what waits to be sent is lost.
	maxQueued      = 10_000
	maxQueuedBytes = 16 << 20
	// fetchBytes ends a reply. Redis serves nobody else while it builds one, and it has to arrive within link.Timeout.
	fetchBytes = 1 << 20
)

var (
	//go:embed copies.lua
	source string
	script = redis.NewScript(source)
)

// A Route is one route's copies on this instance.
type Route struct {
	Breaker, Label string
	Settings       *stale.Settings
	Copies         *stale.Copies
}

// A Carrier serves the routes of one instance. It has a connection only once there is one.
type Carrier struct {
	link       *link.Link
	ctx        context.Context
	stop       context.CancelFunc
	start      sync.Once
	send, load link.Bell

	mu          sync.Mutex
	routes      map[string]Route // by ID
	unloaded    []string
	queue       []change
	queuedBytes int
}

// A change is a copy to put, or without data a URL to drop.
type change struct {
	route, url string
	data       []byte
	ttl        time.Duration
}

// New returns a Carrier that does nothing until Serve.
func New(l *link.Link) *Carrier {
	c := &Carrier{link: l, send: link.NewBell(), load: link.NewBell()}
	c.ctx, c.stop = context.WithCancel(context.Background())
	return c
}

func routeID(breaker, label string) string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%q %q", breaker, label))
	return hex.EncodeToString(sum[:12])
}

// Serve makes these the Carrier's routes, and fetches the copies of those that are new.
func (c *Carrier) Serve(routes []Route) {
	c.mu.Lock()
	defer c.mu.Unlock()
	earlier := c.routes
	c.routes = make(map[string]Route)
	for _, r := range routes {
		id := routeID(r.Breaker, r.Label)
		if c.routes[id] = r; earlier[id].Copies != r.Copies {
			c.markUnloaded(id)
		}
	}
	if len(routes) > 0 {
		c.start.Do(func() {
			go c.link.Listen(c.ctx, channel, c.reload, c.receive)
			go c.work(c.send, c.sendQueue)
			go c.work(c.load, c.loadRoutes)
		})
	}
}

// Stop ends the Carrier's work.
func (c *Carrier) Stop() { c.stop() }

// work does a job at each ring, until it succeeds.
func (c *Carrier) work(bell link.Bell, job func() error) {
	for {
		select {
		case <-c.ctx.Done():
			return
		case <-bell:
		}
		if job() != nil { // the fleet's client reports that Redis is down
			link.Pause(c.ctx, link.RetryEvery)
			bell.Ring()
		}
	}
}

func (c *Carrier) run(route string, args ...any) ([]string, error) {
	return c.link.Run(c.ctx, script, []string{c.link.Key("copies:" + route), c.link.Key("copies:" + route + ":expiry")}, args...)
}

func (c *Carrier) route(id string) (Route, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	r, ok := c.routes[id]
	return r, ok
}

// For returns what a route's stale layer shares through.
func (c *Carrier) For(breaker, label string) stale.Shared { return outlet{c, routeID(breaker, label)} }

type outlet struct {
	carrier *Carrier
	route   string
}

func (o outlet) Put(key stale.Key, data []byte, ttl time.Duration) {
	o.carrier.enqueue(change{o.route, hex.EncodeToString(key[:]), data, ttl})
}

func (o outlet) Drop(key stale.Key) { o.Put(key, nil, 0) }

func (c *Carrier) enqueue(ch change) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.queue) < maxQueued && c.queuedBytes+len(ch.data) <= maxQueuedBytes {
		c.queue, c.queuedBytes = append(c.queue, ch), c.queuedBytes+len(ch.data)
		c.send.Ring()
	}
}

// sendQueue gives up on copies when Redis fails, since their age would be wrong
// later. Drops wait for its return.
func (c *Carrier) sendQueue() error {
	c.mu.Lock()
	queue := c.queue
	c.queue, c.queuedBytes = nil, 0
	c.mu.Unlock()
	for i, ch := range queue {
		if err := c.sendChange(ch); err != nil {
			c.mu.Lock()
			defer c.mu.Unlock()
			c.queue, c.queuedBytes = slices.DeleteFunc(append(queue[i:], c.queue...), func(ch change) bool { return ch.data != nil }), 0
			c.queue = c.queue[:min(len(c.queue), maxQueued)]
			return err
		}
	}
	return nil
}

func (c *Carrier) sendChange(ch change) (err error) {
	heading := c.link.Instance + "\n" + ch.route + "\n" + ch.url + "\n"
	if ch.data == nil {
		_, err = c.run(ch.route, "drop", c.link.Channel(channel), heading, ch.url)
	} else if r, ok := c.route(ch.route); ok {
		_, err = c.run(ch.route, "put", c.link.Channel(channel), heading, ch.url, ch.data, ch.ttl.Milliseconds()+1, r.Settings.MaxSize)
	}
	return err
}

func (c *Carrier) receive(message string) {
	parts := strings.SplitN(message, "\n", 4)
	if len(parts) < 4 || parts[0] == c.link.Instance {
		return
	}
	r, ok := c.route(parts[1])
	url, err := hex.DecodeString(parts[2])
	switch {
	case !ok || err != nil || len(url) != len(stale.Key{}):
	case parts[3] == "":
		r.Copies.Forget(stale.Key(url))
	default:
		r.Copies.Adopt(r.Settings, []byte(parts[3]), 0)
	}
}

// markUnloaded needs c.mu.
func (c *Carrier) markUnloaded(id string) {
	if !slices.Contains(c.unloaded, id) {
		c.unloaded = append(c.unloaded, id)
	}
	c.load.Ring()
}

// reload fetches what was put while this instance wasn't listening.
func (c *Carrier) reload() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for id := range c.routes {
		c.markUnloaded(id)
	}
}

func (c *Carrier) loadRoutes() (failures error) {
	c.mu.Lock()
	ids := c.unloaded
	c.unloaded = nil
	c.mu.Unlock()
	for _, id := range ids {
		if err := c.loadRoute(id); err != nil {
			failures = errors.Join(failures, err)
			c.mu.Lock()
			c.markUnloaded(id)
			c.mu.Unlock()
		}
	}
	return failures
}

func (c *Carrier) loadRoute(id string) error {
	r, ok := c.route(id)
	for cursor := "0"; ok; ok = cursor != "0" {
		reply, err := c.run(id, "scan", cursor)
		if err != nil {
			return err
		}
		cursor = reply[0]
		if err := c.fetch(id, r, reply[1:]); err != nil {
			return err
		}
	}
	return nil
}

func (c *Carrier) fetch(id string, r Route, urls []string) error {
	for len(urls) > 0 {
		args := []any{"fetch", fetchBytes}
		for _, url := range urls {
			args = append(args, url)
		}
		reply, err := c.run(id, args...)
		if err != nil {
			return err
		}
		for pair := range slices.Chunk(reply, 2) {
			if age, err := time.ParseDuration(pair[0]); err == nil {
				r.Copies.Adopt(r.Settings, []byte(pair[1]), age)
			}
		}
		urls = urls[len(reply)/2:]
	}
	return nil
}
