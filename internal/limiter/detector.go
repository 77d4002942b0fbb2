package limiter

import (
	"math"
	"time"
)

const (
	// A window lasts at least this long, and half a latency. The first makes do
	// with fewSamples, since an overload may be there from the start.
	watchTime    = 20 * time.Millisecond
	watchSamples = 16
	fewSamples   = 6

	// A strike is latency up by latencyRise, while throughput rose by less than
	// throughputRise and over backlogShare of the arrivals piled up.
	strikesToLimit = 3
	latencyRise    = 1.4
	throughputRise = 1.25
	backlogShare   = 0.1
	harmlessDelay  = 50 * time.Millisecond // a pause this short is never worth a refusal

	timeoutsToLimit = 0.25
)

// detector decides when an upstream that has no limit needs one.
//
// High latency is not enough, nor is high concurrency: an upstream that has
// merely become slower, or busier, shows both and still answers at the rate it
// is asked. An overloaded one falls behind, and its latency keeps rising while
// its throughput doesn't.
type detector struct {
	calm calm
	mark window // what the next strike is measured from

	markPending int
	arrivals    int // since mark
	strikes     int
	peak        float64 // the best throughput since calm

	// usualTimeouts is the share of timeouts that the last limit couldn't cure.
	usualTimeouts float64
}

// measured reports whether the window is ready for overloaded.
func (d *detector) measured(w *window) bool {
	enough := w.samples >= watchSamples || !d.calm.known() && w.samples >= fewSamples
	return enough && w.length >= watchTime && w.length.Seconds() >= w.typicalLatency()/2
}

// overloaded takes a finished window and the number now pending.
func (d *detector) overloaded(w *window, pending int) bool {
	d.arrivals += w.arrivals
	d.peak = max(d.peak, w.throughput())
	if !d.calm.known() {
		d.calm.learn(w)
		d.setMark(w, pending)
	}
	if w.drowning(min(1, timeoutsToLimit+1.5*d.usualTimeouts)) {
		return true
	}
	if w.timeouts == 0 {
		d.usualTimeouts /= 2
	}
	switch {
	case float64(pending-d.markPending) <= backlogShare*float64(d.arrivals):
		d.calm.learn(w)
		d.strikes, d.peak = 0, w.throughput()
	case w.logLatency()-d.mark.logLatency() < max(math.Log(latencyRise), 2*math.Hypot(w.noise(), d.mark.noise())):
		return false // the mark stays, so that a slow rise adds up
	case w.throughput() > throughputRise*d.mark.throughput():
		d.strikes = max(0, d.strikes-1) // not all of them: throughput is noisy
	default:
		d.strikes++
	}
	d.setMark(w, pending)
	return d.strikes >= strikesToLimit && w.typicalLatency()-d.calm.typical >= harmlessDelay.Seconds()
}

func (d *detector) setMark(w *window, pending int) {
	d.mark, d.markPending, d.arrivals = *w, pending, 0
}

// firstLimit is, by Little's law, the concurrency that gives the best
// throughput seen at the latency from before the overload.
func (d *detector) firstLimit() int {
	return int(math.Ceil(d.peak * d.calm.latency))
}
