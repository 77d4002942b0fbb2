package fleet

import (
	"math"
	"sync/atomic"
	"time"
)

// A stamp is a time on Redis's clock, in microseconds since 1970. No instance's
// own time of day is ever shared.
type stamp int64

// maxStamp is the latest that converts to a time.
const maxStamp = stamp(math.MaxInt64 / time.Microsecond)

func (s stamp) add(d time.Duration) stamp { return s + stamp(d.Microseconds()) }
func (s stamp) duration() time.Duration   { return time.Duration(s) * time.Microsecond }

// clock converts between this instance's monotonic clock and Redis's.
type clock struct {
	now    func() time.Time
	origin time.Time    // when Redis's clock read 0
	latest atomic.Int64 // the highest stamp that this instance knows of
}

// learn takes a reading of Redis's clock, made during a call. The estimate moves
// no more than it must, so a slow call doesn't spoil it.
func (c *clock) learn(reading stamp, sent, received time.Time) {
	earliest, latest := sent.Add(-reading.duration()), received.Add(-reading.duration())
	switch {
	case c.origin.IsZero() || c.origin.After(latest):
		c.origin = latest
	case c.origin.Before(earliest):
		c.origin = earliest
	}
}

func (c *clock) stampOf(t time.Time) stamp   { return stamp(t.Sub(c.origin).Microseconds()) }
func (c *clock) timeOf(s stamp) time.Time    { return c.origin.Add(s.duration()) }
func (c *clock) since(s stamp) time.Duration { return c.now().Sub(c.timeOf(s)) }

func (c *clock) witness(s stamp) {
	for latest := c.latest.Load(); latest < int64(s) && !c.latest.CompareAndSwap(latest, int64(s)); {
		latest = c.latest.Load()
	}
}

// A moment is when something happened here. Its stamp is above all that were
// known here then, so an effect follows its cause even if the estimate is off.
type moment struct {
	at           time.Time
	least, fixed stamp
}

// moment is safe on any goroutine.
func (c *clock) moment() moment { return moment{at: c.now(), least: stamp(c.latest.Add(1))} }

// fix returns m's stamp, the same each time. It needs a reading of Redis's clock.
func (c *clock) fix(m *moment) stamp {
	if m.fixed == 0 {
		m.fixed = max(c.stampOf(m.at), m.least)
		c.witness(m.fixed)
	}
	return m.fixed
}
