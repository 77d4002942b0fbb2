package retry

import (
	"math/rand/v2"
	"time"
)

// Backoff bounds the waits between attempts.
type Backoff struct{ Base, Cap time.Duration }

// ceiling returns the longest wait before retry n.
func (b Backoff) ceiling(n int) time.Duration {
	if b.Base <= b.Cap>>(n-1) {
		return b.Base << (n - 1)
	}
	return b.Cap
}

// before returns the wait before retry n: full jitter, which keeps the clients of
// one failure from coming back together.
func (b Backoff) before(n int, below func(int64) int64) time.Duration {
	return time.Duration(below(int64(max(b.ceiling(n), 1))))
}

// jitter returns a wait of about d at most, and never so short that a loop would spin.
func jitter(d time.Duration) time.Duration { return time.Millisecond + rand.N(d+1) }
