package limiter

import (
	"cmp"
	"container/heap"
	"math"
	"math/rand/v2"
	"time"
)

// The simulation runs open-loop traffic through a real Pool in virtual time.
// Its unit of time is the upstream's mean latency when idle.

type event struct {
	at float64
	do func()
}

// agenda is a heap of events, earliest first.
type agenda []event

func (a agenda) Len() int           { return len(a) }
func (a agenda) Less(i, j int) bool { return a[i].at < a[j].at }
func (a agenda) Swap(i, j int)      { a[i], a[j] = a[j], a[i] }
func (a *agenda) Push(e any)        { *a = append(*a, e.(event)) }
func (a *agenda) Pop() any {
	last := (*a)[len(*a)-1]
	*a = (*a)[:len(*a)-1]
	return last
}

type world struct {
	now       float64
	agenda    agenda
	deadlines []event // in order, which spares the heap most of its events
	afterEach func()
}

func (w *world) after(delay float64, do func()) { heap.Push(&w.agenda, event{w.now + delay, do}) }

// A workload draws one request's work, with a mean of 1.
type workload func(*rand.Rand) float64

func logNormal(sigma float64) workload {
	return func(r *rand.Rand) float64 { return math.Exp(sigma*r.NormFloat64() - sigma*sigma/2) }
}

// mixed has two endpoints: that share of requests takes ratio times as long.
func mixed(share, ratio float64) workload {
	return func(r *rand.Rand) float64 {
		work := logNormal(0.2)(r) / (1 - share + share*ratio)
		if r.Float64() < share {
			return work * ratio
		}
		return work
	}
}

// A phase is a stretch of steady conditions.
type phase struct {
	length   float64
	load     float64 // arrivals, as a multiple of the capacity at slowdown 1
	slowdown float64 // multiplies each request's work; 0 means 1
	batch    int     // requests that arrive together; 0 means 1
}

type scenario struct {
	upstream model
	capacity int           // requests that the upstream runs at full speed
	latency  time.Duration // the unit of time
	work     workload
	deadline float64 // when clients leave
	stubborn bool    // the upstream goes on working for clients that left
	streams  float64 // share of answers that never give their slot back
	phases   []phase
	seed     uint64
}

// A tally counts the requests that arrived in one phase.
type tally struct {
	sent, refused, good int
	latency             float64 // summed over good
	paused              float64 // summed over sent
}

func (t tally) refusedShare() float64 { return float64(t.refused) / float64(t.sent) }

func (t tally) goodShare() float64 { return float64(t.good) / float64(t.sent) }

func (s scenario) run(policy Policy) []tally {
	w := &world{}
	clock := func(t float64) time.Duration { return time.Duration(t * float64(s.latency)) }
	pool := NewPool()
	pool.now = func() time.Duration { return clock(w.now) }
	serve := s.upstream(w, s.capacity)
	random := rand.New(rand.NewPCG(s.seed, 1))

	// Paused requests go on, in order, after the event that ends their pause.
	var paused []func()
	var pause <-chan struct{}
	w.afterEach = func() {
		if len(paused) == 0 {
			return
		}
		select {
		case <-pause:
			for _, resume := range paused {
				resume()
			}
			paused = nil
		default:
		}
	}

	send := func(t *tally, e entry, leavesAt, work float64, stream bool) {
		if e.err != nil {
			t.refused++
			return
		}
		start, over := w.now, false
		cancel := serve(work, func() {
			if over {
				return
			}
			over = true
			t.good++
			t.latency += w.now - start
			e.slot.Observe(clock(w.now-start), Answered)
			if !stream {
				e.slot.Release()
			}
		})
		w.deadlines = append(w.deadlines, event{leavesAt, func() {
			if over {
				return
			}
			over = true
			e.slot.Observe(clock(w.now-start), TimedOut)
			e.slot.Release()
			if !s.stubborn {
				cancel()
			}
		}})
	}

	request := func(t *tally, work float64, stream bool) {
		t.sent++
		e, came := pool.enter("", &policy, true), w.now
		w.afterEach()
		if e.pause == nil {
			send(t, e, came+s.deadline, work, stream)
			return
		}
		if len(paused) == 0 {
			w.after(float64(e.pauseLeft+time.Microsecond)/float64(s.latency), func() { pool.Stats() })
		}
		pause, paused = e.pause, append(paused, func() {
			if t.paused += w.now - came; w.now < came+s.deadline {
				send(t, pool.enter("", &policy, false), came+s.deadline, work, stream)
			}
		})
	}

	tallies := make([]tally, len(s.phases))
	for i, p := range s.phases {
		batch, slowdown := max(p.batch, 1), cmp.Or(p.slowdown, 1)
		gap := float64(batch) / (p.load * float64(s.capacity))
		end := w.now + p.length
		for {
			w.runUntil(min(end, w.now+gap*random.ExpFloat64()))
			if w.now == end {
				break
			}
			for range batch {
				request(&tallies[i], s.work(random)*slowdown, random.Float64() < s.streams)
			}
		}
	}
	w.runUntil(w.now + s.deadline)
	return tallies
}

func (w *world) runUntil(end float64) {
	for {
		var e event
		switch {
		case len(w.deadlines) > 0 && w.deadlines[0].at <= end && (len(w.agenda) == 0 || w.deadlines[0].at < w.agenda[0].at):
			e, w.deadlines = w.deadlines[0], w.deadlines[1:]
		case len(w.agenda) > 0 && w.agenda[0].at <= end:
			e = heap.Pop(&w.agenda).(event)
		default:
			w.now = end
			return
		}
		w.now = e.at
		e.do()
		w.afterEach()
	}
}
