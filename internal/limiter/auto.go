package limiter

import "time"

// A limit is lifted once it has blocked nobody for liftAfter and for
// liftLatencies times the upstream's latency.
const (
	liftAfter     = time.Second
	liftLatencies = 5
)

// auto finds the limit of one key. It sets none until it sees an overload, a
// sudden one by its jam and any other by its detector. Its search then moves the
// limit until nobody runs into it any more. Times count from the Pool's creation.
type auto struct {
	window      window
	detector    detector
	jam         jam
	search      search
	limiting    bool
	lastBlocked time.Duration
}

// newAuto returns an auto that has seen nothing.
func newAuto(now time.Duration) *auto {
	return &auto{window: window{start: now}, jam: jam{pile: window{start: now}}}
}

// advance must precede every change to the number of pending requests.
func (a *auto) advance(now time.Duration, pending int) {
	a.window.extend(now, pending)
	switch {
	case a.limiting && pending < a.search.limit && a.lapsed(now):
		usualTimeouts := a.search.usualTimeouts
		*a = *newAuto(now)
		a.detector.usualTimeouts = usualTimeouts
	case a.jam.due(now, pending):
		if a.jam.resume(now, pending, &a.detector.calm) {
			a.engage(now, &a.jam.pile)
		}
		a.window = window{start: now}
	}
}

// lapsed reports whether the limit has gone unused for long enough to lift it.
func (a *auto) lapsed(now time.Duration) bool {
	quiet := now - a.lastBlocked
	return quiet >= liftAfter && quiet.Seconds() >= liftLatencies*a.search.latency
}

// pauseFor returns the pause that a new request should wait for, or nil.
func (a *auto) pauseFor(now time.Duration, pending int) *pause {
	if a.limiting {
		return nil
	}
	return a.jam.arrive(now, pending, &a.detector.calm)
}

func (a *auto) arrive(now time.Duration, blocked bool) {
	a.window.arrivals++
	if blocked {
		a.window.blocked++
		a.lastBlocked = now
	}
}

func (a *auto) engage(now time.Duration, evidence *window) {
	a.limiting, a.lastBlocked = true, now
	a.search = newSearch(&a.detector, evidence, now)
}

// observe takes one result; pending no longer includes its request.
func (a *auto) observe(now time.Duration, s sample, pending int) {
	switch {
	case s.result == Failed:
	case a.limiting:
		a.search.observe(&a.window, now, s, pending)
	default:
		a.watch(now, s, pending)
	}
}

func (a *auto) watch(now time.Duration, s sample, pending int) {
	w := &a.window
	a.jam.observe(now, s)
	w.add(s)
	// A pause shrinks the backlog, which the detector would take for calm.
	if a.jam.pause == nil && a.detector.measured(w) {
		if a.detector.overloaded(w, pending) {
			a.engage(now, w)
		}
		*w = window{start: now}
	}
}
