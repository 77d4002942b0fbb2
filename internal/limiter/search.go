package limiter

import (
	"math"
	"time"
)

const (
	// A round lasts until its noise is small beside the step, within these bounds.
	roundTime      = 50 * time.Millisecond
	roundSamples   = 20
	roundLatencies = 30 // at most, so that a change is noticed
	roundPrecision = 6  // step over noise

	// Steps are logarithms of the factor between two limits.
	smallestStep = 0.12
	largestStep  = math.Ln2
	stepPerNoise = 3 // a smaller step would be lost in the noise

	// slotCost is the price of concurrency: doubling it must bring 2^0.15, or 11%,
	// more answers. It is what pulls the limit down where throughput is flat.
	slotCost = 0.15

	// doubt is by how much of the noise the higher limit must win, so that chance
	// doesn't walk the limit upward.
	doubt = 0.4

	// A limit that blocks fewer arrivals than this, or is emptier on average,
	// only trims the peaks of a load that the upstream can carry.
	slackBlocked   = 0.02
	slackOccupancy = 0.6

	// More timeouts than this, at over twice the quickest round's latency, are the limit's fault.
	strayTimeouts = 0.05

	// A climb doubles the limit while latency is within this factor of the quickest.
	roomLatency = 1.25

	highestLimit = math.MaxInt32 / 2
)

// search climbs towards the limit that brings the most answers. Each round
// measures one limit, and the next moves towards the better of the last two.
// Comparing only neighbours needs no baseline latency, which an overload would
// inflate and a slower upstream would make wrong.
type search struct {
	limit   int
	since   time.Duration // when the limit was set
	warming int           // results to skip before the round starts

	step   float64
	up     bool // the direction of the last step
	streak int  // steps since the last turn

	climbing bool          // no round has shown the upstream to be busy yet
	hung     bool          // nothing but timeouts came lately
	healedAt time.Duration // when the request that ended the last hang began

	score, noise, latency float64 // of the last round
	quickest              float64 // the lowest typical latency of a round
	usualTimeouts         float64 // their share in the last round with slack
}

// newSearch starts from what the detector saw; w is the evidence of the overload.
func newSearch(d *detector, w *window, now time.Duration) search {
	s := search{latency: w.meanLatency(), quickest: d.calm.typical, hung: w.timeouts == w.samples, usualTimeouts: d.usualTimeouts}
	s.climbFrom(d.firstLimit(), now)
	return s
}

// climbFrom starts afresh from a limit that is likely too low.
func (s *search) climbFrom(limit int, now time.Duration) {
	s.climbing, s.up, s.step, s.streak, s.score = true, true, largestStep, 0, math.Inf(-1)
	s.set(limit, now)
}

func (s *search) set(limit int, now time.Duration) {
	s.limit = min(max(limit, 1), highestLimit)
	s.since, s.warming = now, s.limit
}

// observe adds a result to the round w. A round starts once the old backlog has
// gone and the slots have turned over once under the new limit.
func (s *search) observe(w *window, now time.Duration, r sample, pending int) {
	started := now - r.latency
	if s.hung && r.result == Answered {
		s.hung, s.healedAt = false, started
		s.climbFrom(s.limit, now)
	}
	switch {
	case r.result == TimedOut && started < s.healedAt: // left over from the hang
		return
	case s.warming == 0:
		if w.add(r); !s.measured(w) {
			return
		}
		s.move(w, now)
	case started >= s.since && pending < s.limit:
		s.warming--
	}
	*w = window{start: now}
}

// measured reports whether the round is ready for move.
func (s *search) measured(w *window) bool {
	if w.length < roundTime || w.samples < 4 || !w.spans(1) {
		return false
	}
	if w.timeouts == w.samples || s.hasRoom(w) {
		return true
	}
	return w.samples >= roundSamples && (w.noise() <= s.step/roundPrecision || w.spans(roundLatencies))
}

// hasRoom reports whether a climb can go on without a closer look.
func (s *search) hasRoom(w *window) bool {
	return s.climbing && w.timeouts == 0 && w.logLatency() <= math.Log(roomLatency*s.quickest)+w.noise()
}

// move ends a round and sets the next limit.
func (s *search) move(w *window, now time.Duration) {
	// Throughput is concurrency over latency, which is far steadier than a count of answers.
	score := (1-slotCost)*math.Log(w.pending()) - w.logLatency() + math.Log(1-w.timeoutShare())
	s.climbing, s.hung = s.hasRoom(w), w.timeouts == w.samples
	if !s.climbing && !s.hung && (s.limit == 1 || w.typicalLatency() < s.quickest) {
		s.quickest = w.typicalLatency()
	}
	noise := math.Hypot(w.noise(), s.noise)
	margin := doubt * noise
	if !s.up {
		margin = -margin
	}
	s.steer(w, score-s.score > margin)
	s.step = min(max(s.step, smallestStep, stepPerNoise*noise), largestStep)
	s.score, s.noise, s.latency = score, w.noise(), w.meanLatency()

	if s.up {
		s.set(max(s.limit+1, int(math.Round(float64(s.limit)*math.Exp(s.step)))), now)
	} else {
		s.set(min(s.limit-1, int(math.Round(float64(s.limit)/math.Exp(s.step)))), now)
	}
}

// steer picks the next step's direction and size.
func (s *search) steer(w *window, improved bool) {
	switch {
	case s.climbing:
		s.step = largestStep
	case w.drowning(0.5) || w.timeoutShare() > strayTimeouts && w.typicalLatency() > 2*s.quickest:
		// The upstream may still be working on what timed out, which no score shows.
		s.up, s.step = false, largestStep
	case float64(w.blocked) <= slackBlocked*float64(w.arrivals) || w.pending() < slackOccupancy*float64(s.limit):
		s.up, s.step = true, largestStep
		s.usualTimeouts = w.timeoutShare()
	case s.limit == 1:
		s.up = true
	case !improved:
		s.up, s.step, s.streak = !s.up, s.step/2, 0
	default:
		if s.streak++; s.streak >= 3 {
			s.step *= 2
		}
	}
}
