package limiter

import (
	"fmt"
	"math"
	"math/rand/v2"
	"testing"
	"time"
)

// sizes are the upstreams that every simulated test runs against.
var sizes = []scenario{
	{capacity: 4, latency: 50 * time.Millisecond, deadline: 20},
	{capacity: 16, latency: 10 * time.Millisecond, deadline: 25},
	{capacity: 24, latency: 700 * time.Millisecond, deadline: 12},
}

var (
	steady = logNormal(0.2)
	varied = logNormal(0.8)
)

// atEachSize runs check on s at every size; a deadline that s sets is kept.
func atEachSize(t *testing.T, name string, s scenario, check func(*testing.T, scenario)) {
	t.Helper()
	for i, size := range sizes {
		s := s
		s.capacity, s.latency, s.seed = size.capacity, size.latency, uint64(i)
		if s.deadline == 0 {
			s.deadline = size.deadline
		}
		t.Run(fmt.Sprintf("%s/%d×%s", name, s.capacity, s.latency), func(t *testing.T) { check(t, s) })
	}
}

// last runs s and returns the tally of its last phase.
func (s scenario) last(policy Policy) tally { return s.run(policy)[len(s.phases)-1] }

// byHand is the share of requests answered in time under a fixed limit, in the
// conditions of the last phase. A fixed limit settles soon, so a short run will do.
func (s scenario) byHand(limit int) float64 {
	warmUp := s.phases[len(s.phases)-1]
	measured := warmUp
	warmUp.length, measured.length = min(s.deadline, 25), 2000/(measured.load*float64(s.capacity))
	s.phases = []phase{warmUp, measured}
	s.streams = 0 // they would fill any fixed limit
	return s.last(Policy{Limit: limit}).goodShare()
}

// bestByHand is byHand for the best of several limits.
func (s scenario) bestByHand() float64 {
	return max(s.byHand(s.capacity), s.byHand(2*s.capacity), s.byHand(5*s.capacity))
}

func expectNear(t *testing.T, auto tally, ratio, best float64) {
	t.Helper()
	if auto.goodShare() < ratio*best {
		t.Errorf("answered %.3f in time, want %g of the best fixed limit's %.3f", auto.goodShare(), ratio, best)
	}
}

func TestAutoUnderOverload(t *testing.T) {
	upstreams := map[string]scenario{
		"worker pool":          {upstream: workerPool, work: varied},
		"stubborn worker pool": {upstream: workerPool, work: steady, stubborn: true},
		"mixed worker pool":    {upstream: workerPool, work: mixed(0.2, 10), stubborn: true},
		"sharing":              {upstream: sharing(1), work: steady},
		"stubborn sharing":     {upstream: sharing(1), work: varied, stubborn: true},
		"thrashing":            {upstream: sharing(1.3), work: steady},
		"degrading":            {upstream: degrading, work: steady},
		"gradual":              {upstream: gradual, work: steady, stubborn: true},
		"with streams":         {upstream: workerPool, work: steady, streams: 0.1},
	}
	for name, s := range upstreams {
		s.phases = []phase{{length: 50, load: 0.5}, {length: 200, load: 3}, {length: 300, load: 3}}
		atEachSize(t, name, s, func(t *testing.T, s scenario) {
			none, best, ratio := s.byHand(math.MaxInt), s.bestByHand(), 0.8
			if name == "mixed worker pool" && s.capacity < 10 {
				ratio = 0.7 // a known weakness: few and uneven answers force large steps
			}
			for _, s.phases = range [][]phase{s.phases, s.phases[1:]} { // after a quiet time, and from the start
				auto := s.run(Policy{Auto: true})
				onset, later := auto[len(auto)-2], auto[len(auto)-1]
				if all := (tally{sent: onset.sent + later.sent, good: onset.good + later.good}).goodShare(); all < 2*none {
					t.Errorf("answered %.3f in time, want twice the %.3f of no limit", all, none)
				}
				expectNear(t, later, ratio, best)
			}
		})
	}
}

// What this upstream is given before the limit comes, it is busy with for long after.
func TestAutoCatchesACollapseEarly(t *testing.T) {
	s := scenario{upstream: degrading, work: logNormal(0.3), stubborn: true, phases: []phase{{length: 50, load: 0.5}, {length: 600, load: 3}}}
	atEachSize(t, "with its onset", s, func(t *testing.T, s scenario) {
		expectNear(t, s.last(Policy{Auto: true}), 0.8, s.bestByHand())
	})
}

func TestAutoLeavesAHealthyUpstreamAlone(t *testing.T) {
	quiet := phase{length: 50, load: 0.5}
	busy := []phase{{length: 500, load: 0.7}}
	oneHangs := func(r *rand.Rand) float64 {
		if r.Float64() < 0.3 {
			return 1e6
		}
		return steady(r)
	}
	cases := map[string]scenario{
		"busy":                {upstream: workerPool, work: varied, phases: busy},
		"mixed endpoints":     {upstream: sharing(1), work: mixed(0.1, 50), phases: busy},
		"streams":             {upstream: workerPool, work: steady, streams: 0.5, phases: busy},
		"batches":             {upstream: workerPool, work: steady, phases: []phase{{length: 300, load: 0.4, batch: 8}}},
		"short spike":         {upstream: workerPool, work: steady, phases: []phase{quiet, {length: 2, load: 2}, quiet}},
		"burst":               {upstream: elastic, work: varied, phases: []phase{quiet, {length: 5, load: 20}, quiet}},
		"cold start":          {upstream: elastic, work: varied, phases: []phase{{length: 20, load: 30}}},
		"mixed cold start":    {upstream: elastic, work: mixed(0.5, 100), phases: []phase{{length: 20, load: 30}}},
		"three times slower":  {upstream: elastic, work: varied, phases: []phase{quiet, {length: 100, load: 0.5, slowdown: 3}}},
		"ten times slower":    {upstream: elastic, work: mixed(0.2, 20), phases: []phase{quiet, {length: 200, load: 0.5, slowdown: 10}}},
		"fifty times slower":  {upstream: elastic, work: logNormal(0), phases: []phase{quiet, {length: 300, load: 0.5, slowdown: 50}}},
		"an endpoint hanging": {upstream: elastic, work: oneHangs, deadline: 50, phases: busy},
	}
	for name, s := range cases {
		if s.deadline == 0 {
			s.deadline = 1000
		}
		atEachSize(t, name, s, func(t *testing.T, s scenario) {
			for i, got := range s.run(Policy{Auto: true}) {
				if got.refusedShare() >= 0.001 {
					t.Errorf("phase %d: refused %d of %d", i, got.refused, got.sent)
				}
				if pause := got.paused / float64(got.sent); pause > max(1, s.phases[i].slowdown)/2 {
					t.Errorf("phase %d: the mean pause was %.2f, over half a latency", i, pause)
				}
			}
		})
	}
}

func TestAutoRecovers(t *testing.T) {
	troubles := map[string]phase{
		"overload": {length: 300, load: 3},
		"hang":     {length: 300, load: 0.6, slowdown: 1e6},
	}
	for name, trouble := range troubles {
		s := scenario{upstream: sharing(1), work: varied, phases: []phase{
			trouble, {length: 200, load: 0.6}, {length: 300, load: 0.6},
		}}
		atEachSize(t, name, s, func(t *testing.T, s scenario) {
			got := s.run(Policy{Auto: true})
			if got[0].refused == 0 || got[2].refused > 0 {
				t.Errorf("refused %d during the trouble and %d well after it, want some and none", got[0].refused, got[2].refused)
			}
		})
	}
}

func TestAutoRecoversQuicklyFromALongHang(t *testing.T) {
	s := scenario{upstream: sharing(1), work: varied, phases: []phase{
		{length: 50, load: 0.6}, {length: 150, load: 0.6, slowdown: 1e6}, {length: 80, load: 0.6},
	}}
	atEachSize(t, "sharing", s, func(t *testing.T, s scenario) {
		if got := s.last(Policy{Auto: true}).goodShare(); got < 0.6 {
			t.Errorf("answered %.2f of the requests in the 80 latencies after it", got)
		}
	})
}

// Clients that never time out leave latency as the only signal.
func TestAutoDoesNotDriftUpward(t *testing.T) {
	for name, upstream := range map[string]model{"worker pool": workerPool, "sharing": sharing(1)} {
		s := scenario{upstream: upstream, work: varied, deadline: 200}
		for range 5 {
			s.phases = append(s.phases, phase{length: 300, load: 2})
		}
		atEachSize(t, name, s, func(t *testing.T, s scenario) {
			for i, got := range s.run(Policy{Auto: true})[1:] {
				if mean := got.latency / float64(got.good); mean > 4 {
					t.Errorf("phase %d: latency is %.1f times the idle one", i+1, mean)
				}
			}
		})
	}
}

func TestAutoFollowsTheBaseLatencyDuringOverload(t *testing.T) {
	for _, slowdown := range []float64{0.25, 4} {
		s := scenario{upstream: workerPool, work: steady, phases: []phase{
			{length: 200, load: 3},
			{length: 300 * slowdown, load: 3 / slowdown, slowdown: slowdown},
		}}
		atEachSize(t, fmt.Sprint(slowdown), s, func(t *testing.T, s scenario) {
			expectNear(t, s.last(Policy{Auto: true}), 0.8, s.bestByHand())
		})
	}
}

// Clients with a deadline near the idle latency look like an overload once, not for ever.
func TestAutoLearnsThatALimitDoesNotHelp(t *testing.T) {
	s := scenario{upstream: elastic, work: steady, deadline: 1.1, phases: []phase{{length: 500, load: 2}, {length: 500, load: 2}}}
	atEachSize(t, "impatient", s, func(t *testing.T, s scenario) {
		if got := s.last(Policy{Auto: true}); got.refusedShare() > 0.05 {
			t.Errorf("refused %d of %d", got.refused, got.sent)
		}
	})
}
