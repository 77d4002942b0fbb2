package stale

import (
	"bytes"
	"encoding/gob"
	"time"

	"golang.org/x/time/rate"

	"github.com/caddybreaker/caddy-breaker/internal/attempt"
)

// Shared carries one route's public copies to the same route on the other
// instances of a fleet. Copies are pushed, never fetched, so no request waits.
//
// Both methods are called on the request path, from many goroutines, and must
// not block. They may lose messages. Those that arrive should keep their order,
// and should not come back to their sender. A route puts at most 100 copies and
// 8 MiB a second, and drops a URL at most once for each time it was put or adopted.
type Shared interface {
	// Put has every other instance call [Copies.Adopt] with data, which is opaque
	// and now belongs to Put. It may also keep data under key, in place of what
	// was there, for ttl, and give it to instances that join later.
	Put(key Key, data []byte, ttl time.Duration)
	// Drop has every other instance call [Copies.Forget], and deletes what Put kept.
	Drop(key Key)
}

const (
	// version is the first byte of a shared copy. The rest is a parcel in gob.
	version = 1
	// shareInterval is the least time between two shares of one copy.
	shareInterval = time.Second
	// A route's quota per second. A small copy counts as one share's worth of bytes.
	maxShares     = 100
	maxShareBytes = 8 << 20
)

// A parcel is a public copy on its way to another instance. It holds no time
// of day, so clocks need not agree.
type parcel struct {
	URL, Key                  Key
	Terms                     terms
	Header                    map[string][]string
	Body                      []byte
	SinceBegan, SinceReceived time.Duration
}

// isSound reports whether share could have made p. A copy from the future, for one, would outlast every drop.
func (p *parcel) isSound() bool {
	for name := range p.Header {
		if isPerRequest(name) {
			return false
		}
	}
	inRange := func(d time.Duration) bool { return d >= 0 && d <= longest }
	return p.Terms.Shape.Public && p.URL != p.Key && len(p.Terms.Shape.Vary) <= maxVary &&
		inRange(p.SinceBegan) && inRange(p.SinceReceived) && inRange(p.Terms.InitialAge) && inRange(p.Terms.Freshness)
}

type quota struct{ bytes *rate.Limiter }

func newQuota() quota { return quota{rate.NewLimiter(maxShareBytes, maxShareBytes)} }

func (q quota) allows(size int) bool {
	return q.bytes.AllowN(time.Now(), max(size, maxShareBytes/maxShares))
}

// share sends a to the fleet if it is news, or if the fleet's copy is getting old.
func (r *read) share(url, key Key, a *answer) {
	if r.Shared == nil || !a.Shape.Public {
		return
	}
	now, life := attempt.Now(), min(r.TTL, a.Life)
	interval := shareInterval
	if !a.unshared {
		interval = max(interval, life/10)
	}
	left := a.lifeLeft(now, r.TTL)
	if left <= 0 || a.sharedAt != 0 && now-a.sharedAt < interval || !r.store.quota.allows(len(a.Body)) {
		return
	}
	data := bytes.NewBuffer([]byte{version})
	if gob.NewEncoder(data).Encode(parcel{url, key, a.terms, a.Header, a.Body, now - a.began, now - a.received}) != nil {
		return
	}
	a.sharedAt, a.unshared = now, false
	a.page.shared.Store(true)
	r.Shared.Put(url, data.Bytes(), left)
	if r.store.page(url) != a.page { // a drop may have overtaken the Put
		r.Shared.Drop(url)
	}
}

// unshare tells the fleet to drop a URL, if its page says that there is anything to drop.
func (l *layer) unshare(url Key, p *page) {
	if l.Shared != nil && p != nil && p.shared.Swap(false) {
		l.Shared.Drop(url)
	}
}

// Adopt takes in what another instance gave to [Shared.Put]. waited is how long
// ago that was: zero for a message, and for kept data its first ttl less what is
// left. s is the route's current settings. Data that is damaged, of another
// version, too large or older than the copy already here is ignored. Adopt does
// not keep data, and does not call Shared.
func (c *Copies) Adopt(s *Settings, data []byte, waited time.Duration) {
	var p parcel
	if len(data) == 0 || data[0] != version || gob.NewDecoder(bytes.NewReader(data[1:])).Decode(&p) != nil {
		return
	}
	if !p.isSound() || int64(len(p.Body)) > s.MaxBody {
		return
	}
	store, sent := c.open(s.MaxSize), attempt.Now()-waited
	a := &answer{content: content{p.Terms, p.Header, p.Body}, began: sent - p.SinceBegan, received: sent - p.SinceReceived, sharedAt: sent}
	if a.page = store.pageFor(p.URL, a.began, s.TTL); a.page != nil {
		a.page.shared.Store(true)
		store.put(p.Key, a, s.TTL)
	}
}

// Forget drops the copies of a URL that another instance gave to [Shared.Drop].
// It does not call Shared.
func (c *Copies) Forget(key Key) {
	if store := c.store.Load(); store != nil {
		store.drop(key)
	}
}
