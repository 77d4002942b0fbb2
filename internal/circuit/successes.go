package circuit

import (
	"hash/maphash"
	"sync/atomic"
	"time"

	"github.com/caddybreaker/caddy-breaker/internal/attempt"
)

const (
	successSlots = 256
	timeBits     = 48 // of milliseconds; the rest of a slot tells whose it is
	timeMask     = 1<<timeBits - 1
)

// recentSuccesses knows when circuits last succeeded, in fixed memory, since a
// healthy key has no record. A key can lose its slot to another; it then seems
// not to have succeeded, until it does again.
type recentSuccesses struct {
	slots atomic.Pointer[[successSlots]atomic.Uint64] // nil until used
}

var successSeed = maphash.MakeSeed()

func (s *recentSuccesses) slot(key string) (slot *atomic.Uint64, owner uint64) {
	if s.slots.Load() == nil {
		s.slots.CompareAndSwap(nil, new([successSlots]atomic.Uint64))
	}
	hash := maphash.String(successSeed, key)
	return &s.slots.Load()[hash%successSlots], hash&^timeMask | 1<<63
}

func nowMilliseconds() uint64 { return uint64(attempt.Now().Milliseconds()) }

// noteSuccess reports whether verdict is key's first success in this millisecond.
func (b *books) noteSuccess(key string, verdict attempt.Verdict) bool {
	return verdict == attempt.Success && b.successes.note(key)
}

func (s *recentSuccesses) note(key string) (isNew bool) {
	slot, owner := s.slot(key)
	entry := owner | nowMilliseconds()
	if isNew = slot.Load() != entry; isNew { // spares the cache line
		slot.Store(entry)
	}
	return isNew
}

// within reports whether key has succeeded in the last d.
func (s *recentSuccesses) within(key string, d time.Duration) bool {
	slot, owner := s.slot(key)
	entry := slot.Load()
	age := time.Duration(nowMilliseconds()-entry&timeMask) * time.Millisecond
	return entry&^timeMask == owner && age < d-time.Millisecond
}
