// Package records keeps idempotency records in Redis. Each step is one script,
// and every time in it is Redis's own.
package records

import (
	"context"
	"crypto/rand"
	_ "embed"
	"encoding/hex"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"time"

	"github.com/caddybreaker/caddy-breaker/internal/fleet/link"
	"github.com/caddybreaker/caddy-breaker/internal/idempotency"
	"github.com/caddybreaker/caddy-breaker/internal/wait"
)

const (
	// lease is how long a record stays Running after its holder has died.
	lease      = 5 * time.Second
	renewEvery = lease / 4
	// A result that Redis didn't take is offered again for this long.
	settleFor = time.Minute
)

var (
	//go:embed records.lua
	source string
	script = link.NewScript(source)

	errDown = errors.New("redis is down")
)

// A Store is an [idempotency.Store] that all instances share.
type Store struct {
	link *link.Link
	down func() bool

	mu      sync.Mutex
	holds   int
	drained func() // called when there are none
}

// New returns a Store. While down reports true, it fails without waiting for Redis.
func New(l *link.Link, down func() bool) *Store { return &Store{link: l, down: down} }

// AfterHolds calls f once no hold is left to settle.
func (s *Store) AfterHolds(f func()) {
	s.mu.Lock()
	s.drained = f
	s.mu.Unlock()
	s.countHolds(0)
}

func (s *Store) countHolds(change int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.holds += change; s.holds == 0 && s.drained != nil {
		s.drained()
		s.drained = nil
	}
}

func (s *Store) run(ctx context.Context, step string, name idempotency.Digest, args ...any) ([]string, error) {
	return s.link.Run(ctx, script, nil, append([]any{step, s.link.Key("idempotency:"), text(name)}, args...)...)
}

func text(d idempotency.Digest) string { return hex.EncodeToString(d[:]) }

// milliseconds rounds up: no record may go before its time.
func milliseconds(d time.Duration) int64 { return d.Milliseconds() + 1 }

// stateOf takes a state that it can't read for one that forbids another run.
func stateOf(number string) idempotency.State {
	state, err := strconv.ParseUint(number, 10, 8)
	if err != nil || len(number) > 1 {
		return idempotency.Unknown
	}
	return idempotency.State(state)
}

// Get returns the key's record.
func (s *Store) Get(ctx context.Context, key idempotency.Key) (idempotency.Record, error) {
	if s.down() {
		return idempotency.Record{}, errDown
	}
	reply, err := s.run(ctx, "get", key.Name, text(key.Caller))
	if err != nil {
		return idempotency.Record{}, err
	}
	return idempotency.Record{State: stateOf(reply[0]), Data: []byte(reply[1])}, nil
}

// Claim takes a key.
func (s *Store) Claim(ctx context.Context, c idempotency.Claim) (idempotency.Hold, idempotency.Record, error) {
	var none idempotency.Record
	if s.down() {
		return nil, none, errDown
	}
	h := &hold{store: s, key: c.Key, token: rand.Text(), ttl: milliseconds(c.TTL)}
	s.countHolds(1)
	reply, err := s.run(ctx, "claim", c.Key.Name, text(c.Key.Caller), h.token, text(c.Key.Scope),
		c.Data, idempotency.SizeOf(c.Data), c.Replaces, c.MaxSize, h.ttl, lease.Milliseconds())
	switch {
	case err != nil && len(c.Replaces) == 0 && !errors.Is(err, link.ErrRejected):
		// Redis may have taken the claim all the same, of a request that is never sent.
		go h.settleLater(none)
		return nil, none, err
	case err == nil && reply[0] == "held":
		var renewing context.Context
		renewing, h.stopRenewing = context.WithCancel(context.WithoutCancel(ctx))
		go h.renew(renewing)
		return h, none, nil
	}
	s.countHolds(-1)
	switch {
	case err != nil:
	case reply[0] == "taken":
		return nil, idempotency.Record{State: stateOf(reply[1]), Data: []byte(reply[2])}, nil
	case reply[0] == "full":
		err = idempotency.ErrFull
	case reply[0] == "share":
		err = idempotency.ErrShareFull
	default:
		err = fmt.Errorf("redis may evict records: its maxmemory-policy is %s; set it to noeviction", reply[1])
	}
	return nil, none, err
}

// Release frees the records of a name whose outcome is lost.
func (s *Store) Release(ctx context.Context, name idempotency.Digest) (released idempotency.Released, err error) {
	states, err := s.run(ctx, "release", name)
	for _, state := range states {
		released.Count(stateOf(state))
	}
	return released, err
}

// A hold's token is in its record, so that it never touches a later claim's.
type hold struct {
	store        *Store
	key          idempotency.Key
	token        string
	ttl          int64
	stopRenewing context.CancelFunc
}

func (h *hold) renew(ctx context.Context) {
	for wait.For(ctx, renewEvery) {
		// After a failure the next may work; if none does, the record becomes Unknown.
		_, _ = h.store.run(ctx, "renew", h.key.Name, text(h.key.Caller), h.token, h.ttl, lease.Milliseconds())
	}
}

func (h *hold) Settle(r idempotency.Record) error {
	h.stopRenewing()
	if err := h.write(r); err != nil {
		go h.settleLater(r)
		return err
	}
	h.store.countHolds(-1)
	return nil
}

func (h *hold) write(r idempotency.Record) error {
	_, err := h.store.run(context.Background(), "settle", h.key.Name, text(h.key.Caller), h.token,
		int(r.State), r.Data, idempotency.SizeOf(r.Data), h.ttl)
	return err
}

func (h *hold) settleLater(r idempotency.Record) {
	defer h.store.countHolds(-1)
	for began := time.Now(); time.Since(began) < settleFor; {
		if time.Sleep(link.RetryEvery); h.write(r) == nil {
			return
		}
	}
}

var _ idempotency.Store = (*Store)(nil)
