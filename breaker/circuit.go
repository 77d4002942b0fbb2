package breaker

import (
	"math"
	"sync"
	"sync/atomic"
	"time"
	"unique"
)

// phase is the stored part of a circuit's state. The clock supplies the rest.
type phase uint32

const (
	phaseClosed  phase = iota
	phaseRamping       // closed, and perhaps admitting only a share
	phaseRemoved       // no longer in the table: look the code up again
	phaseCooling       // open, or half-open once the wait is over
	phaseProbing       // half-open, the slot taken
	phaseWaiting       // half-open, the slot handed back
)

func (p phase) closed() bool { return p <= phaseRemoved }

// announced is the state that the last Transition reported.
func (p phase) announced() State {
	switch {
	case p.closed():
		return Closed
	case p == phaseCooling:
		return Open
	default:
		return HalfOpen
	}
}

type atomicPhase struct{ value atomic.Uint32 }

func (a *atomicPhase) get() phase  { return phase(a.value.Load()) }
func (a *atomicPhase) set(p phase) { a.value.Store(uint32(p)) }

// circuit is the record of one code. It takes 96 bytes, which keeps a failing
// code within 256 with its rule's state and its map entry. Every write holds mu;
// the atomic fields let a refusal do without it.
type circuit struct {
	mu        sync.Mutex
	changedAt atomic.Int64  // when it last opened or closed
	wanted    atomic.Int64  // the last wait, before the policy's bounds
	epoch     uint64        // permits older than this are late
	outageAt  time.Duration // when the outage began
	touchedAt time.Duration // the last result, or the probe slot's last change
	cause     unique.Handle[string]
	order     *order  // for the adaptive threshold
	window    *window // for the failure rate
	phase     atomicPhase
	turn      atomic.Uint32 // see probe.go
	prober    uint32        // hash of the last probe's kind
	failures  uint32
	credit    float32 // calls that the ramp owes
	probe     uint16  // number of the last probe
	hadOutage bool    // changedAt and wanted describe one
	byRate    bool
}

func (c *circuit) changed() time.Duration { return time.Duration(c.changedAt.Load()) }

func (c *circuit) countFailure(cause string, now time.Duration) {
	if c.failures < math.MaxInt32 {
		c.failures++
	}
	c.noteFailure(cause, now)
}

func (c *circuit) noteFailure(cause string, now time.Duration) {
	c.cause, c.touchedAt = unique.Make(cause), now
}

func (c *circuit) lastCause() string {
	if c.failures == 0 {
		return ""
	}
	return c.cause.Value()
}

// enter starts a new stretch of the circuit's life: earlier permits are late.
func (c *circuit) enter(next phase, epoch uint64, now time.Duration) {
	c.epoch, c.touchedAt, c.window = epoch, now, nil
	if c.order != nil {
		c.order.clearRun()
	}
	c.changedAt.Store(int64(now))
	c.phase.set(next)
}

func (c *circuit) forget(epoch uint64, now time.Duration) {
	c.failures, c.order, c.hadOutage = 0, nil, false
	c.turn.Store(turnFair)
	c.enter(phaseClosed, epoch, now)
}

// waitOf bounds the wait when it is read, so that new rules apply to a circuit
// that is already open.
func (b *Breaker) waitOf(c *circuit) time.Duration {
	return min(max(time.Duration(c.wanted.Load()), b.minWait), b.maxWait)
}

// coolingFor returns how long c stays open, or nothing positive if it is not.
func (b *Breaker) coolingFor(c *circuit) time.Duration {
	if c.phase.get() != phaseCooling {
		return 0
	}
	changed := c.changed()
	return b.waitOf(c) - max(b.now()-changed, 0)
}

func (b *Breaker) stateOf(c *circuit) State {
	switch {
	case b.coolingFor(c) > 0:
		return Open
	case c.phase.get().closed():
		return Closed
	default:
		return HalfOpen
	}
}

func (b *Breaker) statusOf(code string, c *circuit) Status {
	status := Status{Code: code, State: b.stateOf(c), Failures: int(c.failures), Cause: c.lastCause()}
	if status.State != Closed {
		status.OpenedAt, status.ByRate = b.start.Add(c.outageAt), c.byRate
		status.NextProbe = b.start.Add(c.changed()).Add(b.waitOf(c))
		status.Probing = status.State == HalfOpen && b.slotTaken(c, b.now())
	} else if c.phase.get() == phaseRamping && b.now()-c.changed() < b.ramp {
		status.RampEnds = b.start.Add(c.changed()).Add(b.ramp)
	}
	return status
}
