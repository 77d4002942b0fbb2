package attempt

import (
	"sync"
	"sync/atomic"
	"time"
)

// A Waiter is told when a [WaitTimer] runs out.
type Waiter interface {
	WaitOver()
}

// A Clock runs the timers of one limit. They end in the order in which they
// start, so a list and one runtime timer do for all; a runtime timer for each
// request would cost a proxy more than 1% of its throughput.
type Clock struct {
	limit time.Duration

	mu             sync.Mutex
	oldest, newest *WaitTimer
	set            bool // the runtime timer is
}

// NewClock returns a Clock, or nil for a limit of zero, which is none.
func NewClock(limit time.Duration) *Clock {
	if limit == 0 {
		return nil
	}
	return &Clock{limit: limit}
}

func (c *Clock) add(t *WaitTimer, began time.Duration) {
	c.mu.Lock()
	defer c.mu.Unlock()
	t.listed, t.listedAt, t.older = true, began, c.newest
	if c.newest == nil {
		c.oldest = t
	} else {
		c.newest.newer = t
	}
	if c.newest = t; !c.set {
		c.set = true
		time.AfterFunc(c.limit, c.ring)
	}
}

// unlist needs c.mu.
func (c *Clock) unlist(t *WaitTimer) {
	if !t.listed {
		return
	}
	if t.older == nil {
		c.oldest = t.newer
	} else {
		t.older.newer = t.newer
	}
	if t.newer == nil {
		c.newest = t.older
	} else {
		t.newer.older = t.older
	}
	t.listed, t.older, t.newer = false, nil, nil
}

func (c *Clock) ring() {
	for t := c.nextDue(); t != nil; t = c.nextDue() {
		t.check()
	}
}

// nextDue takes a timer whose time has come, or else sets the runtime timer for the next.
func (c *Clock) nextDue() *WaitTimer {
	c.mu.Lock()
	defer c.mu.Unlock()
	t := c.oldest
	if t == nil {
		c.set = false
		return nil
	}
	if left := c.limit - (Now() - t.listedAt); left > 0 {
		time.AfterFunc(left, c.ring)
		return nil
	}
	c.unlist(t)
	return t
}

// A WaitTimer times a wait for the upstream. It stands still while the client's
// upload is what everyone waits for.
type WaitTimer struct {
	// The Clock's lock guards these.
	older, newer *WaitTimer
	listedAt     time.Duration
	listed       bool

	fired  atomic.Bool
	mu     sync.Mutex
	clock  *Clock      // nil unless running
	extra  *time.Timer // for the time that an upload added
	upload *upload
	waiter Waiter
	began  time.Duration
}

// Start has waiter told, on another goroutine, once x has waited out clock's
// limit, counted from began. With a nil clock that is never.
func (t *WaitTimer) Start(clock *Clock, x *Exchange, began time.Duration, waiter Waiter) {
	if clock == nil {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.clock, t.upload, t.waiter, t.began = clock, x.upload, waiter, began
	clock.add(t, began)
}

func (t *WaitTimer) check() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.clock == nil || t.fired.Load() {
		return
	}
	if left := t.clock.limit - t.upload.upstreamWait(t.began, Now()); left > 0 {
		t.extra = time.AfterFunc(left, t.check)
		return
	}
	t.fired.Store(true)
	t.waiter.WaitOver()
}

// Stop reports whether it came in time. The waiter is not called after it returns.
func (t *WaitTimer) Stop() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.clock != nil {
		t.clock.mu.Lock()
		t.clock.unlist(t)
		t.clock.mu.Unlock()
		if t.clock = nil; t.extra != nil {
			t.extra.Stop()
		}
	}
	return !t.fired.Load()
}
