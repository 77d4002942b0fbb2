package limiter

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"
)

// A call is an Acquire in a goroutine of its own, inside a synctest bubble.
type call struct {
	slot   Slot
	err    error
	done   atomic.Bool
	cancel func()
}

func start(p *Pool, key string, policy Policy) *call {
	ctx, cancel := context.WithCancel(context.Background())
	c := &call{cancel: cancel}
	go func() {
		c.slot, c.err = p.Acquire(ctx, key, &policy)
		c.done.Store(true)
	}()
	synctest.Wait()
	return c
}

func (c *call) String() string {
	synctest.Wait()
	switch {
	case !c.done.Load():
		return "waiting"
	case c.err != nil:
		return c.err.Error()
	default:
		return "admitted"
	}
}

func expect(t *testing.T, c *call, want string) {
	t.Helper()
	if got := c.String(); got != want {
		t.Fatalf("call is %q, want %q", got, want)
	}
}

func expectEmpty(t rapid.TB, p *Pool) {
	t.Helper()
	if s := p.Stats(); s.InFlight != 0 || s.Queued != 0 || p.own.pending != 0 || len(p.keyed) != 0 {
		t.Fatalf("left over: %+v, %d pending, %d keys", s, p.own.pending, len(p.keyed))
	}
}

func TestWaitEndsAtMaxWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, policy := NewPool(), Policy{Limit: 1, Queue: 1, MaxWait: time.Second}
		holder, queued := start(p, "", policy), start(p, "", policy)
		time.Sleep(time.Second - 1)
		expect(t, queued, "waiting")
		if got, want := p.Stats(), (Stats{InFlight: 1, Queued: 1, Limit: 1}); got != want {
			t.Errorf("stats %+v, want %+v", got, want)
		}
		time.Sleep(time.Nanosecond)
		expect(t, queued, ErrWaitedTooLong.Error())
		holder.slot.Release()
		expectEmpty(t, p)
	})
}

func TestZeroSlotIsHarmless(t *testing.T) {
	p, policy := NewPool(), Policy{Limit: 1}
	_, _ = p.Acquire(t.Context(), "", &policy)
	refused, err := p.Acquire(t.Context(), "", &policy)
	refused.Observe(time.Second, Answered)
	refused.Release()
	if !errors.Is(err, ErrFull) || p.Stats().InFlight != 1 {
		t.Errorf("error %v and %+v, want ErrFull and one in flight", err, p.Stats())
	}
}

// A line models one key.
type line struct {
	limit         int
	held, waiting []*call
}

func (l *line) serve(want map[*call]string) {
	for len(l.waiting) > 0 && len(l.held) < l.limit {
		want[l.waiting[0]] = "admitted"
		l.held, l.waiting = append(l.held, l.waiting[0]), l.waiting[1:]
	}
}

// pick removes one of the calls and returns it.
func pick(t *rapid.T, calls *[]*call) *call {
	i := rapid.IntRange(0, len(*calls)-1).Draw(t, "which")
	c := (*calls)[i]
	*calls = append((*calls)[:i], (*calls)[i+1:]...)
	return c
}

// drain ends every call, which must leave the pool empty.
func drain(t *rapid.T, p *Pool, calls map[*call]string) {
	for c := range calls {
		c.cancel()
	}
	synctest.Wait()
	for c := range calls {
		c.slot.Release()
	}
	expectEmpty(t, p)
}

// The model is a list of holders and a list of waiters per key, under a policy that keeps changing.
func TestPoolMatchesItsModel(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		rapid.SyncTest(t, func(t *rapid.T) {
			p := NewPool()
			lines := map[string]*line{"": {}, "a": {}, "b": {}}
			want := map[*call]string{}
			defer drain(t, p, want)
			for range rapid.IntRange(1, 40).Draw(t, "steps") {
				key := rapid.SampledFrom([]string{"", "a", "b"}).Draw(t, "key")
				l := lines[key]
				switch action := rapid.IntRange(0, 4).Draw(t, "action"); {
				case action == 3 && len(l.held) > 0:
					c := pick(t, &l.held)
					c.slot.Observe(time.Second, Answered)
					c.slot.Release()
					c.slot.Release()
				case action == 4 && len(l.waiting) > 0:
					c := pick(t, &l.waiting)
					c.cancel()
					want[c] = context.Canceled.Error()
				default:
					l.limit = rapid.IntRange(1, 3).Draw(t, "limit")
					queue := rapid.IntRange(0, 3).Draw(t, "queue")
					l.serve(want)
					c := start(p, key, Policy{Limit: l.limit, Queue: queue, MaxWait: time.Hour})
					want[c] = ErrFull.Error()
					if len(l.held) < l.limit || len(l.waiting) < queue {
						want[c], l.waiting = "waiting", append(l.waiting, c)
					}
				}
				l.serve(want)
				for c, state := range want {
					if got := c.String(); got != state {
						t.Fatalf("a call is %q, want %q", got, state)
					}
				}
			}
		})
	})
}

// Holds, waits and cancellations all end on the same ticks, so waiters leave just as they are granted.
func TestNoSlotIsLostInARace(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, policy := NewPool(), Policy{Limit: 2, Queue: 4, MaxWait: 2 * time.Second}
		var running [2]atomic.Int32
		var clients sync.WaitGroup
		for client := range 16 {
			clients.Go(func() {
				for i := range 200 {
					ctx, cancel := context.WithTimeout(t.Context(), time.Duration(1+i%3)*time.Second)
					slot, err := p.Acquire(ctx, []string{"", "a"}[client%2], &policy)
					cancel()
					if err != nil {
						time.Sleep(time.Second)
						continue
					}
					if n := running[client%2].Add(1); n > 2 {
						t.Errorf("%d running, over the limit", n)
					}
					time.Sleep(time.Second)
					running[client%2].Add(-1)
					slot.Release()
				}
			})
		}
		clients.Wait()
		expectEmpty(t, p)
	})
}

func TestOwnKeyDoesNotAllocate(t *testing.T) {
	for _, policy := range []Policy{{Limit: 1}, {Auto: true}} {
		p, ctx := NewPool(), t.Context()
		allocs := testing.AllocsPerRun(100, func() {
			slot, _ := p.Acquire(ctx, "", &policy)
			slot.Observe(time.Millisecond, Answered)
			slot.Release()
		})
		if allocs != 0 {
			t.Errorf("%+v: %v allocations", policy, allocs)
		}
	}
}

// drown lets enough of key's requests end in that result to set an Auto limit, if anything will.
func drown(p *Pool, key string, policy Policy, result Result) {
	slots := make([]Slot, fewSamples)
	for i := range slots {
		slots[i], _ = p.Acquire(context.Background(), key, &policy)
	}
	time.Sleep(100 * time.Millisecond)
	for i := range slots {
		slots[i].Observe(100*time.Millisecond, result)
		slots[i].Release()
	}
}

func TestAutoKeepsOnlyLimitedKeysAndOnlyMaxKeys(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, policy := NewPool(), Policy{Auto: true, MaxKeys: 3}
		drown(p, "healthy", policy, Answered)
		drown(p, "failing", policy, Failed)
		expectEmpty(t, p)

		for i := range 5 {
			drown(p, fmt.Sprint(i), policy, TimedOut)
		}
		if len(p.keyed) != 3 {
			t.Errorf("%d keys kept, want 3", len(p.keyed))
		}
		holder := start(p, "4", policy)
		expect(t, start(p, "4", policy), ErrFull.Error())
		holder.slot.Release()

		time.Sleep(time.Minute)
		drown(p, "healthy", policy, Answered)
		expectEmpty(t, p)
	})
}

func TestAutoServesTheQueueWhenHeadersArrive(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, policy := NewPool(), Policy{Auto: true, Queue: 1, MaxWait: time.Hour}
		drown(p, "", policy, TimedOut)
		stream, queued := start(p, "", policy), start(p, "", policy)
		expect(t, queued, "waiting")
		stream.slot.Observe(time.Millisecond, Answered)
		expect(t, queued, "admitted")
		if got, want := p.Stats(), (Stats{InFlight: 2, Limit: 1}); got != want {
			t.Errorf("stats %+v, want %+v", got, want)
		}
		stream.slot.Release()
		queued.slot.Release()
		time.Sleep(time.Minute)
		if got := p.Stats(); got != (Stats{}) {
			t.Errorf("stats %+v after a quiet minute, want no limit", got)
		}
	})
}

func TestSwitchingBetweenAutoAndFixedKeepsTheCount(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, fixed := NewPool(), Policy{Limit: 1, Queue: 1, MaxWait: time.Hour}
		first := start(p, "a", Policy{Auto: true})
		second := start(p, "a", fixed)
		expect(t, second, "waiting")
		third := start(p, "a", Policy{Auto: true})
		for _, c := range []*call{first, second, third} {
			expect(t, c, "admitted")
			c.slot.Release()
		}
		expectEmpty(t, p)
	})
}

// pileUp has quick answers and then none, until a request pauses. It returns that and the pile.
func pileUp(t *testing.T, p *Pool, policy Policy) (paused *call, pile []*call) {
	t.Helper()
	for range 2 * watchSamples {
		c := start(p, "", policy)
		time.Sleep(10 * time.Millisecond)
		c.slot.Observe(10*time.Millisecond, Answered)
		c.slot.Release()
	}
	for range 100 {
		time.Sleep(time.Millisecond)
		c := start(p, "", policy)
		if c.String() == "waiting" {
			return c, pile
		}
		pile = append(pile, c)
	}
	return nil, pile
}

func TestAPauseEnds(t *testing.T) {
	for name, c := range map[string]struct {
		event func(paused *call, pile []*call)
		want  string
	}{
		"in time":                {func(*call, []*call) { time.Sleep(250 * time.Millisecond) }, "admitted"},
		"when the client leaves": {func(paused *call, _ []*call) { paused.cancel() }, context.Canceled.Error()},
		"when the pile has gone": {func(_ *call, pile []*call) {
			for _, c := range pile {
				c.slot.Release()
			}
		}, "admitted"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				p := NewPool()
				paused, pile := pileUp(t, p, Policy{Auto: true})
				if got := p.Stats(); paused == nil || got.Queued != 1 {
					t.Fatalf("stats %+v, want one request paused", got)
				}
				c.event(paused, pile)
				expect(t, paused, c.want)
				for _, c := range append(pile, paused) {
					c.slot.Release()
				}
				expectEmpty(t, p)
			})
		})
	}
}

func TestNoPause(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		if paused, _ := pileUp(t, NewPool(), Policy{Auto: true, NoPause: true}); paused != nil {
			t.Error("a request paused")
			paused.cancel()
		}
	})
}
