// Package fleet makes the circuits and operator actions of several instances one, through Redis.
//
// Redis holds a log with the latest record of each circuit. One goroutine per
// instance adds its news and reads the others', in one call: when it has news,
// when another rings, and a few times a second in case a ring was lost. Requests
// only leave notes for that goroutine. docs/fleet.md has the rules and the format.
package fleet

import (
	"context"
	"sync"
	"sync/atomic"
	"time"
	"unique"

	"github.com/puzpuzpuz/xsync/v4"
	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"github.com/caddybreaker/caddy-breaker/internal/fleet/link"
	"github.com/caddybreaker/caddy-breaker/internal/wait"
)

const (
	// An instance calls Redis at most this often, however much happens.
	callsPerSecond, callBurst = 25, 20
	maxWritesPerCall          = 500
	sweepEvery                = 10 * time.Second
)

// A Client is one instance's part in a fleet.
type Client struct {
	link    *link.Link
	clock   clock
	bell    wait.Bell
	inbox   inbox
	turns   *xsync.Map[circuitID, *turn] // of the circuits that are open for the fleet
	readAt  atomic.Pointer[time.Time]    // when the last call began, or nil if it failed
	tried   chan struct{}                // closed after the first call
	stop    context.CancelFunc
	running sync.WaitGroup

	// The rest belongs to the goroutine.
	host     Host
	tables   map[unique.Handle[Name]]*table
	position position
	circuits map[circuitID]*circuit
	unsent   map[*circuit]struct{} // those that may have something to write
	watched  map[*circuit]struct{} // those to look at as time passes
	resets   resets
	holds    heldRules
	sweptAt  time.Time
}

// New returns a Client that does nothing until Start. now is the clock of the host's breakers.
func New(l *link.Link, now func() time.Time) *Client {
	return &Client{
		link: l, clock: clock{now: now}, bell: wait.NewBell(), turns: xsync.NewMap[circuitID, *turn](), tried: make(chan struct{}),
		circuits: make(map[circuitID]*circuit), unsent: make(map[*circuit]struct{}), watched: make(map[*circuit]struct{}),
		resets: resets{byID: make(map[string]*reset), since: now()},
	}
}

// Start joins the fleet in the background. [Client.Serve] comes first.
func (c *Client) Start() {
	var ctx context.Context
	ctx, c.stop = context.WithCancel(context.Background())
	c.running.Go(func() { c.run(ctx) })
	again := false
	subscribed := func() {
		// Redis may have restarted from an older snapshot.
		c.leave(func(n *notes) { n.reread = n.reread || again })
		again = true
	}
	go c.link.Listen(ctx, bellChannel, subscribed, func(sender string) {
		if sender != c.link.Instance {
			c.bell.Ring()
		}
	})
}

// Stop leaves the fleet. After it returns the host hears nothing more.
func (c *Client) Stop() {
	if c.stop != nil {
		c.stop()
		c.running.Wait()
	}
	c.readAt.Store(nil)
}

// Tried is closed once the fleet's state has been adopted, or Redis has failed to give it.
func (c *Client) Tried() <-chan struct{} { return c.tried }

// Up reports whether the last call to Redis worked.
func (c *Client) Up() bool { return c.readAt.Load() != nil }

// Down reports whether it failed. Before the first, a Client is neither up nor down.
func (c *Client) Down() bool {
	select {
	case <-c.tried:
		return !c.Up()
	default:
		return false
	}
}

func (c *Client) run(ctx context.Context) {
	c.step(ctx)
	close(c.tried)
	pace := rate.NewLimiter(callsPerSecond, callBurst)
	for pace.Wait(ctx) == nil {
		bell := c.bell
		if !c.Up() {
			bell = nil
		}
		select {
		case <-ctx.Done():
			return
		case <-bell:
		case <-time.After(link.RetryEvery):
		}
		c.step(ctx)
	}
}

func (c *Client) step(ctx context.Context) {
	began := c.clock.now()
	err := c.exchange(ctx)
	switch {
	case ctx.Err() != nil:
	case err != nil:
		if !c.Down() {
			c.link.Logger().Warn("redis is down; circuits carry on locally", zap.Error(err))
		}
		c.readAt.Store(nil)
	default:
		if c.readAt.Swap(&began) == nil {
			c.link.Logger().Info("redis is up", zap.String("instance", c.link.Instance))
		}
	}
}

func (c *Client) exchange(ctx context.Context) error {
	c.readNotes()
	var writes []record
	if c.position.epoch != "" {
		writes = c.compose()
	}
	news, err := c.call(ctx, writes)
	if err != nil {
		return err
	}
	c.position = news.position
	c.readNotes() // what has happened here meanwhile may be newer
	c.apply(news)
	c.review() // now, because a write from before the news would have lost to it
	c.sweep(news.oldest)
	if len(c.unsent) > 0 || c.resets.unsent() {
		c.bell.Ring()
	}
	return c.shareHolds(ctx, news.holdsVersion)
}

func (c *Client) compose() []record {
	writes := c.composeResets()
	for k := range c.unsent {
		if len(writes) >= maxWritesPerCall {
			break
		}
		if r, ok := c.recordFor(k); ok {
			writes = append(writes, r)
		} else {
			delete(c.unsent, k)
		}
	}
	return writes
}

// apply takes resets first, so that nothing which they have undone is adopted.
func (c *Client) apply(news news) {
	if news.whole {
		for _, r := range c.resets.byID {
			r.seq = 0
		}
		for _, k := range c.circuits {
			k.seq = 0
		}
	}
	for _, r := range news.records {
		c.clock.witness(r.At)
		if r.Kind == kindReset {
			c.applyReset(r)
		}
	}
	for _, r := range news.records {
		if r.Kind == kindOpen || r.Kind == kindClosed {
			c.applyRecord(r)
		}
	}
	if news.whole {
		for _, k := range c.circuits {
			if k.seq == 0 && k.Kind == kindOpen {
				c.unsent[k] = struct{}{}
			}
		}
	}
}

// sweep forgets what has left the log, which begins at oldest. It waits a while,
// because what a flush has removed is still needed to refute older news.
func (c *Client) sweep(oldest int64) {
	const keepFor = 10 * time.Minute
	now := c.clock.now()
	if now.Sub(c.sweptAt) < sweepEvery {
		return
	}
	c.sweptAt = now
	for id, k := range c.circuits {
		_, unsent := c.unsent[k]
		if k.seq < oldest && !unsent && (len(c.circuits) > maxRecords || !k.alone && c.clock.since(k.At) > keepFor) {
			delete(c.circuits, id)
			delete(c.watched, k)
			c.turns.Delete(id)
		}
	}
	c.sweepResets()
}
