package limiter

import (
	"math"
	"time"
)

// finestLatency keeps the logarithm finite, and scheduling noise out of it.
const finestLatency = 100 * time.Microsecond

// sample is one request's wait for the upstream.
type sample struct {
	latency time.Duration
	result  Result
	depth   int // requests pending when it was admitted, itself included
}

// window sums up a stretch of one key's traffic. Its latencies are in seconds.
//
// They are mostly averaged as logarithms. A queue delays every request and moves
// that average; a few slow endpoints, which would swamp a plain mean, don't.
type window struct {
	start    time.Duration
	length   time.Duration
	area     float64 // pending requests × seconds
	arrivals int
	blocked  int // arrivals that found no free slot

	samples    int // answers and timeouts
	timeouts   int
	latencySum float64
	timeoutSum float64

	logs, depths moments
	products     float64 // of each sample's log latency and depth
}

// moments are the sums that give a mean and a variance.
type moments struct{ sum, squares float64 }

func (m *moments) add(x float64) {
	m.sum += x
	m.squares += x * x
}

// spread is the sum of the n values' squared distances from their mean.
func (m *moments) spread(n int) float64 { return max(0, m.squares-m.sum*m.sum/float64(n)) }

// extend moves the window's end to now; pending is the count since its last end.
func (w *window) extend(now time.Duration, pending int) {
	length := now - w.start
	w.area += float64(pending) * (length - w.length).Seconds()
	w.length = length
}

func (w *window) add(s sample) {
	latency := max(s.latency, finestLatency).Seconds()
	log, depth := math.Log(latency), float64(s.depth)
	w.samples++
	w.latencySum += latency
	w.logs.add(log)
	w.depths.add(depth)
	w.products += log * depth
	if s.result == TimedOut {
		w.timeouts++
		w.timeoutSum += latency
	}
}

// pending is the average number of requests that were waiting for the upstream.
func (w *window) pending() float64 { return w.area / w.length.Seconds() }

// throughput is answers a second.
func (w *window) throughput() float64 { return float64(w.samples-w.timeouts) / w.length.Seconds() }

func (w *window) timeoutShare() float64 { return float64(w.timeouts) / float64(w.samples) }

func (w *window) meanLatency() float64 { return w.latencySum / float64(w.samples) }

func (w *window) meanDepth() float64 { return w.depths.sum / float64(w.samples) }

func (w *window) logLatency() float64 { return w.logs.sum / float64(w.samples) }

// typicalLatency is the geometric mean.
func (w *window) typicalLatency() float64 { return math.Exp(w.logLatency()) }

// noise is the standard error of logLatency.
func (w *window) noise() float64 { return math.Sqrt(w.logs.spread(w.samples)) / float64(w.samples) }

// spans reports whether the window is as long as that many of its requests in a row.
func (w *window) spans(latencies float64) bool {
	return w.length.Seconds() >= latencies*w.meanLatency()
}

// drowning reports whether at least that share timed out and the rest came
// close. One endpoint that hangs beside quick ones is no overload.
func (w *window) drowning(share float64) bool {
	return w.timeouts > 0 && w.timeoutShare() >= share &&
		w.typicalLatency() >= w.timeoutSum/float64(w.timeouts)/2
}

// slowsWithDepth reports whether requests that found more others pending took
// longer, with a t-statistic above t.
func (w *window) slowsWithDepth(t float64) bool {
	if w.noise() < 1e-3 {
		return false // equal latencies, but for rounding
	}
	n := float64(w.samples)
	covariance := w.products - w.logs.sum*w.depths.sum/n
	r := covariance / math.Sqrt(w.logs.spread(w.samples)*w.depths.spread(w.samples))
	return r > 0 && r*r*(n-2) > t*t*(1-r*r)
}
