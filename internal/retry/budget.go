package retry

import (
	"sync"
	"sync/atomic"
	"time"
)

const (
	// floorPerSecond lets a quiet route retry too.
	floorPerSecond = 10
	// memory is how long a request goes on paying for retries. It is short, since
	// whatever is saved up is spent on the upstream just as it fails.
	memory = time.Second
)

// A Budget holds retries to a share of the requests of the last second, plus 10
// a second. The zero Budget is ready for use, and it outlives a config.
type Budget struct {
	requests atomic.Int64 // since the current period began
	period   atomic.Int64

	streaks streaks

	// Retries counts those made, and Denied those that the budget didn't allow.
	Retries, Denied atomic.Uint64

	mu                      sync.Mutex
	lastRequests, lastSpent int64
	spent                   int64
}

func (b *Budget) countRequest(now time.Duration) {
	if b.period.Load() != int64(now/memory) {
		b.mu.Lock()
		b.advance(now)
		b.mu.Unlock()
	}
	b.requests.Add(1)
}

func (b *Budget) advance(now time.Duration) {
	periods := int64(now/memory) - b.period.Load()
	if periods <= 0 {
		return
	}
	b.lastRequests, b.lastSpent, b.spent = b.requests.Swap(0), b.spent, 0
	if periods > 1 {
		b.lastRequests, b.lastSpent = 0, 0
	}
	b.period.Add(periods)
}

// spend takes one retry from the budget, if it has one.
func (b *Budget) spend(now time.Duration, share float64) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.advance(now)
	// The last period counts for the part of it that is still within memory.
	weight := 1 - float64(now%memory)/float64(memory)
	requests := float64(b.requests.Load()) + weight*float64(b.lastRequests)
	spent := float64(b.spent) + weight*float64(b.lastSpent)
	if spent+1 > share*requests+floorPerSecond*memory.Seconds() {
		return false
	}
	b.spent++
	return true
}
