package limiter

import (
	"math"
	"time"
)

// calmWeight is small, so that the start of an overload doesn't pass for calm.
const calmWeight = 0.25

// calm is what a key is like while its backlog doesn't grow. Latencies are in seconds.
type calm struct {
	latency, typical float64 // the mean, and the geometric mean
	depth            float64
}

func (c *calm) known() bool { return c.depth > 0 }

func (c *calm) latencies(n float64) time.Duration {
	return time.Duration(n * c.latency * float64(time.Second))
}

func (c *calm) learn(w *window) {
	blend := func(old, latest float64) float64 {
		if old == 0 {
			return latest
		}
		return old * math.Pow(latest/old, calmWeight)
	}
	*c = calm{blend(c.latency, w.meanLatency()), blend(c.typical, w.typicalLatency()), blend(c.depth, w.meanDepth())}
}
