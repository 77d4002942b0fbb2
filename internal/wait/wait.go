// Package wait holds the ways in which a goroutine waits for time or for work.
package wait

import (
	"context"
	"time"
)

// Until reports whether done is closed before limit passes or ctx ends.
func Until(ctx context.Context, done <-chan struct{}, limit time.Duration) bool {
	timer := time.NewTimer(limit)
	defer timer.Stop()
	select {
	case <-done:
		return true
	case <-timer.C:
	case <-ctx.Done():
	}
	return false
}

// For waits for d, and reports whether ctx is still alive.
func For(ctx context.Context, d time.Duration) bool {
	Until(ctx, nil, d)
	return ctx.Err() == nil
}

// A Bell wakes one goroutine. Rings that come while it is busy count as one.
type Bell chan struct{}

// NewBell returns a Bell that has not rung.
func NewBell() Bell { return make(Bell, 1) }

// Ring never blocks.
func (b Bell) Ring() {
	select {
	case b <- struct{}{}:
	default:
	}
}
