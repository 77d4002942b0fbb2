package limiter

import (
	"math"
	"time"
)

const (
	// A pile is at least pileSize requests and pileGrowth times the usual number.
	// It has grown for pileLatencies, lately by pileShare of the arrivals.
	pileSize      = 16
	pileGrowth    = 3
	pileLatencies = 1.5
	pileTime      = 10 * time.Millisecond
	pileShare     = 2.0 / 3

	// A pause lasts until half of the pile has gone, and at most this long.
	// Where the evidence only leans to overload, it may last twice as long.
	pauseLatencies = 12
	pauseTime      = 100 * time.Millisecond

	// These are t-statistics of latency against depth in the pile.
	leaning, convincing = 1.0, 3.0

	jamSamples = 5
	jamDemand  = 2 // requests that came during the pause, for each answer
	jamDelay   = 15 * time.Millisecond
)

// jam catches a sudden overload long before the detector could. An upstream that
// does less the more it is given may need minutes for what it takes in meanwhile.
//
// So early, an overload looks like an upstream that has merely become slower, and
// that must cost nobody a refusal. New requests therefore pause until the pile
// shows which it is: under overload, those deeper in it take longer.
type jam struct {
	pile    window // the requests admitted since few were pending
	growth  growth
	cleared int // the size that the last pause found harmless, with those it held
	pause   *pause
}

type pause struct {
	over          chan struct{}
	began, length time.Duration
	size          int // of the pile when it began
	held, answers int // since then
}

func (p *pause) left(now time.Duration) time.Duration { return p.began + 2*p.length - now }

// growth is how many requests came lately, and by how many the pending ones grew.
type growth struct {
	since, notedAt time.Duration
	pending        int
	came, grew     float64
}

func newGrowth(now time.Duration, pending int) growth {
	return growth{since: now, notedAt: now, pending: pending}
}

// steep takes an arrival, and reports whether most have piled up for as long as memory.
func (g *growth) steep(now, memory time.Duration, pending int) bool {
	fade := math.Exp(float64(g.notedAt-now) / float64(memory))
	g.came, g.grew = g.came*fade+1, g.grew*fade+float64(pending-g.pending)
	g.notedAt, g.pending = now, pending
	return now-g.since >= memory && g.grew >= pileShare*g.came
}

// arrive returns the pause that a new request should wait for, or nil.
func (j *jam) arrive(now time.Duration, pending int, calm *calm) *pause {
	if j.pause == nil {
		if !calm.known() {
			return nil
		}
		if float64(pending) <= 1.5*calm.depth+1 {
			*j = jam{pile: window{start: now}, growth: newGrowth(now, pending)}
			return nil
		}
		steep := j.growth.steep(now, max(pileTime, calm.latencies(pileLatencies)), pending)
		if !steep || pending < max(pileSize, j.cleared, int(pileGrowth*calm.depth)) {
			return nil
		}
		j.pause = &pause{over: make(chan struct{}), began: now, length: max(pauseTime, calm.latencies(pauseLatencies)), size: pending}
	}
	j.pause.held++
	return j.pause
}

func (j *jam) observe(now time.Duration, s sample) {
	if now-s.latency > j.pile.start {
		j.pile.add(s)
	}
	if j.pause != nil && s.result == Answered {
		j.pause.answers++
	}
}

// due reports whether there is a pause, and it is time to end it.
func (j *jam) due(now time.Duration, pending int) bool {
	switch p := j.pause; {
	case p == nil:
		return false
	case j.pile.slowsWithDepth(leaning) && !j.pile.slowsWithDepth(convincing):
		return p.left(now) <= 0 || pending <= p.size/8
	default:
		return p.left(now) <= p.length || pending <= p.size/2
	}
}

// resume ends the pause, and reports whether it has shown an overload. If not,
// the pile stays as evidence: a larger one that takes longer is an overload too.
func (j *jam) resume(now time.Duration, pending int, calm *calm) bool {
	p := j.pause
	close(p.over)
	j.pause, j.cleared, j.growth = nil, p.size+p.held, newGrowth(now, pending)
	return j.pile.samples >= jamSamples && j.pile.slowsWithDepth(convincing) &&
		p.held >= jamDemand*p.answers && j.pile.meanLatency() >= calm.latency+jamDelay.Seconds()
}
