package copies

import (
	"encoding/hex"
	"slices"
	"time"

	"github.com/caddybreaker/caddy-breaker/internal/stale"
)

// Beyond these, what waits to be sent is lost.
const (
	maxQueued      = 10_000
	maxQueuedBytes = 16 << 20
)

// A change is a copy to put, or without data a URL to drop.
type change struct {
	route, url string
	data       []byte
	ttl        time.Duration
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
