package copies

import (
	"encoding/hex"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/caddybreaker/caddy-breaker/internal/stale"
)

// fetchBytes ends a reply. Redis serves nobody else while it builds one, and it has to arrive within link.Timeout.
const fetchBytes = 1 << 20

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
