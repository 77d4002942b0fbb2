// Package limiter bounds how many requests run at once under each key, with a
// first-come queue in front. It knows nothing of Caddy or HTTP and starts no
// goroutines.
package limiter

import (
	"cmp"
	"container/list"
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddybreaker/caddy-breaker/internal/wait"
)

var (
	// ErrFull means that every slot and every place in the queue was taken.
	ErrFull = errors.New("concurrency limit reached")
	// ErrWaitedTooLong means that no slot came free within Policy.MaxWait.
	ErrWaitedTooLong = errors.New("waited too long for a slot")
)

// Policy is the configuration of a Pool. It comes with each Acquire, and a key
// follows the last one it saw.
type Policy struct {
	Limit   int           // slots per key, at least 1; ignored with Auto
	Auto    bool          // find the limit from what Slot.Observe reports
	Queue   int           // requests per key that may wait for a slot
	MaxWait time.Duration // how long each may wait
	NoPause bool          // Auto never delays a request, and so sees an overload later
	MaxKeys int           // idle keys for which Auto keeps what it has learned
}

// Stats is a Pool's state at one moment.
type Stats struct {
	InFlight int // slots held, under all keys
	Queued   int // requests queued or paused, under all keys
	Limit    int // of key ""; 0 while it has none
}

// Pool holds the counts and no configuration, so it can outlive a reload.
// A key takes memory only while it has requests, or a limit that Auto found.
type Pool struct {
	now    func() time.Duration // since the Pool was made
	paused atomic.Int64

	mu       sync.Mutex
	own      gate // key "", which needs no lookup and no allocation
	keyed    map[string]*gate
	idle     list.List // of *gate, kept for their Auto limit; longest idle first
	maxKeys  int       // bounds idle
	inFlight int
	queued   int
}

// waiter is a request in the queue. Its slot is filled in before granted closes.
type waiter struct {
	gate    *gate
	place   *list.Element
	granted chan struct{}
	slot    Slot
}

// NewPool returns an empty Pool.
func NewPool() *Pool {
	created := time.Now()
	return &Pool{
		now:   func() time.Duration { return time.Since(created) },
		keyed: make(map[string]*gate),
	}
}

// Acquire takes one of key's slots, waiting for it if the policy allows,
// and through one pause of Auto's at most.
// It fails with ErrFull, ErrWaitedTooLong or the context's error.
func (p *Pool) Acquire(ctx context.Context, key string, policy *Policy) (Slot, error) {
	e := p.enter(key, policy, !policy.NoPause)
	if e.pause != nil {
		wait.Until(ctx, e.pause, e.pauseLeft) // if its time is up, entering again ends it
		p.paused.Add(-1)
		if err := ctx.Err(); err != nil {
			return Slot{}, err
		}
		e = p.enter(key, policy, false)
	}
	w := e.waiter
	if w == nil {
		return e.slot, e.err
	}
	if wait.Until(ctx, w.granted, policy.MaxWait) && ctx.Err() == nil {
		return w.slot, nil
	}
	p.mu.Lock()
	if w.slot.pool == nil {
		w.gate.waiters.Remove(w.place)
		p.queued--
	}
	p.mu.Unlock()
	w.slot.Release() // in case it was granted just as the wait ended
	return Slot{}, cmp.Or(ctx.Err(), ErrWaitedTooLong)
}

// An entry is what a request gets at once: a slot, an error, a place in the queue or a pause.
type entry struct {
	slot      Slot
	err       error
	waiter    *waiter
	pause     <-chan struct{}
	pauseLeft time.Duration
}

func (p *Pool) enter(key string, policy *Policy, mayPause bool) entry {
	p.mu.Lock()
	defer p.mu.Unlock()
	g := p.gate(key)
	p.adopt(g, policy)
	now := p.advance(g)
	p.grant(g) // a raised limit serves the queue before the newcomer
	full := g.full()
	if a := g.auto; a != nil {
		if mayPause {
			if pause := a.pauseFor(now, g.pending); pause != nil {
				p.paused.Add(1)
				return entry{pause: pause.over, pauseLeft: pause.left(now)}
			}
		}
		a.arrive(now, full)
	}
	switch {
	case !full:
		return entry{slot: p.take(g)}
	case g.waiters.Len() >= policy.Queue:
		return entry{err: ErrFull}
	}
	w := &waiter{gate: g, granted: make(chan struct{})}
	w.place = g.waiters.PushBack(w)
	p.queued++
	return entry{waiter: w}
}

// Stats returns the current counts.
func (p *Pool) Stats() Stats {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.advance(&p.own)
	return Stats{InFlight: p.inFlight, Queued: p.queued + int(p.paused.Load()), Limit: p.own.limit()}
}

func (p *Pool) gate(key string) *gate {
	if key == "" {
		return &p.own
	}
	g := p.keyed[key]
	if g == nil {
		g = &gate{key: key}
		p.keyed[key] = g
	} else if g.idle != nil {
		p.idle.Remove(g.idle)
		g.idle = nil
	}
	return g
}

func (p *Pool) adopt(g *gate, policy *Policy) {
	p.maxKeys = policy.MaxKeys
	if !policy.Auto {
		g.auto, g.fixed = nil, policy.Limit
	} else if g.auto == nil {
		g.auto = newAuto(p.now())
	}
}

// advance brings an Auto limit up to the present, which it returns. A fixed
// limit doesn't pay for reading the clock.
func (p *Pool) advance(g *gate) time.Duration {
	if g.auto == nil {
		return 0
	}
	now := p.now()
	g.auto.advance(now, g.pending)
	return now
}

func (p *Pool) take(g *gate) Slot {
	g.inFlight++
	g.pending++
	p.inFlight++
	return Slot{pool: p, gate: g, depth: g.pending}
}

// grant hands free slots to the queue, oldest first.
func (p *Pool) grant(g *gate) {
	for g.waiters.Len() > 0 && !g.full() {
		w := g.waiters.Remove(g.waiters.Front()).(*waiter)
		p.queued--
		w.slot = p.take(g)
		close(w.granted)
	}
}

// retire forgets a key that has no requests left, unless it has an Auto limit:
// an overloaded key with a small limit is often idle for a moment.
func (p *Pool) retire(g *gate) {
	if g == &p.own || g.inFlight > 0 || g.waiters.Len() > 0 {
		return
	}
	if g.auto != nil && g.auto.limiting {
		g.idle = p.idle.PushBack(g)
	} else {
		delete(p.keyed, g.key)
	}
	for p.idle.Len() > 0 {
		oldest := p.idle.Front().Value.(*gate)
		if p.idle.Len() <= p.maxKeys && !oldest.auto.lapsed(p.now()) {
			return
		}
		p.idle.Remove(oldest.idle)
		delete(p.keyed, oldest.key)
	}
}
