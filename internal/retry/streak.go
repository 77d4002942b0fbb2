package retry

import (
	"net/http"
	"sync"
	"sync/atomic"
	"time"
)

// So many requests that fail in a row look like an outage. The numbers are the
// breaker's: where good answers have come between failures, five come by chance.
const (
	outageRun = 5
	mixedRun  = 20
)

// streaks has a streak for each circuit on which a request that has failed is
// still under way. Those requests are its bound.
type streaks struct {
	count atomic.Int64 // spares a healthy route the lock and the key

	mu    sync.Mutex
	byKey map[string]*streak
}

// of returns the streak of a request's circuit, or nil.
func (all *streaks) of(r *http.Request, keyOf func(*http.Request) string) *streak {
	if all.count.Load() == 0 {
		return nil
	}
	key := keyOf(r)
	all.mu.Lock()
	defer all.mu.Unlock()
	return all.byKey[key]
}

// join returns key's streak, and keeps it until leave.
func (all *streaks) join(key string) *streak {
	all.mu.Lock()
	defer all.mu.Unlock()
	s := all.byKey[key]
	if s == nil {
		if all.byKey == nil {
			all.byKey = make(map[string]*streak)
		}
		s = &streak{key: key, beganAt: time.Now(), needed: outageRun}
		all.byKey[key] = s
		all.count.Add(1)
	}
	s.members++
	return s
}

func (all *streaks) leave(s *streak) {
	all.mu.Lock()
	defer all.mu.Unlock()
	if s.members--; s.members == 0 {
		delete(all.byKey, s.key)
		all.count.Add(-1)
		s.end() // for those who pause on it
	}
}

// A streak is what the requests on one circuit have learned from each other.
// While they all fail, one pioneer at a time calls the upstream for the rest.
type streak struct {
	key     string
	beganAt time.Time
	members int // guarded by streaks.mu

	mu               sync.Mutex
	failures, needed int // requests since the last good answer, and how many make an outage
	failedAt, ledAt  time.Time
	pauseEnds        time.Time // for new requests
}

// noteFailure takes a failed attempt. If that makes an outage, new requests pause for at most pause.
func (s *streak) noteFailure(firstAttempt bool, pause time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.failedAt = time.Now(); firstAttempt {
		if s.failures++; s.failures == s.needed {
			s.pauseEnds = s.failedAt.Add(pause)
		}
	}
}

// noteAnswer takes a good one. For a beat, one that was asked for before the first failure is old news.
func (s *streak) noteAnswer(waited, beat time.Duration) {
	if time.Since(s.beganAt) >= min(waited, beat) {
		s.end()
	}
}

func (s *streak) end() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.clear()
}

func (s *streak) clear() { s.failures, s.needed, s.ledAt = 0, mixedRun, time.Time{} }

// allFail reports whether the upstream seems to be down. It may be called on nil.
func (s *streak) allFail() bool {
	if s == nil {
		return false
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.failures >= s.needed
}

// down is allFail under s.mu. Failures are quick, so it takes a pioneer that has
// been out for longer than a beat as good news.
func (s *streak) down(now time.Time, beat time.Duration) bool {
	if s.pioneerOut() && now.Sub(s.ledAt) >= beat {
		s.clear()
	}
	return s.failures >= s.needed
}

func (s *streak) pioneerOut() bool { return s.ledAt.After(s.failedAt) }

// pauses reports whether a new request should wait. If not, it has to be sent:
// it may be the pioneer.
func (s *streak) pauses(beat time.Duration) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	now := time.Now()
	if !s.down(now, beat) || !now.Before(s.pauseEnds) {
		return false
	}
	if s.pioneerOut() || now.Sub(s.ledAt) < beat/2 {
		return true
	}
	s.ledAt = now
	return false
}

// advice is what to do about a retry.
type advice uint8

const (
	send advice = iota
	stay        // ask again soon
	skip        // it has just been made by another request, and failed
)

// advise decides on a retry whose wait may last until latest.
func (s *streak) advise(latest time.Time, beat time.Duration) advice {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch now := time.Now(); {
	case !s.down(now, beat):
		return send
	case now.Before(latest):
		return stay
	case now.Sub(s.failedAt) < beat/2:
		return skip
	case s.pioneerOut():
		return stay
	default:
		s.ledAt = now
		return send
	}
}
