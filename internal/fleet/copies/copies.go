// Package copies carries public stale copies between instances. Each is pushed to
// all of them, and kept in Redis for those that join later.
package copies

import (
	"context"
	"crypto/sha256"
	_ "embed"
	"encoding/hex"
	"fmt"
	"sync"

	"github.com/caddybreaker/caddy-breaker/internal/fleet/link"
	"github.com/caddybreaker/caddy-breaker/internal/stale"
	"github.com/caddybreaker/caddy-breaker/internal/wait"
)

const channel = "copies"

var (
	//go:embed copies.lua
	source string
	script = link.NewScript(source)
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
	send, load wait.Bell

	mu          sync.Mutex
	routes      map[string]Route // by ID
	unloaded    []string
	queue       []change
	queuedBytes int
}

// New returns a Carrier that does nothing until Serve.
func New(l *link.Link) *Carrier {
	c := &Carrier{link: l, send: wait.NewBell(), load: wait.NewBell()}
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
func (c *Carrier) work(bell wait.Bell, job func() error) {
	for {
		select {
		case <-c.ctx.Done():
			return
		case <-bell:
		}
		if job() != nil { // the fleet's client reports that Redis is down
			wait.For(c.ctx, link.RetryEvery)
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
