// Package storetest checks that a store keeps the promises of [idempotency.Store].
package storetest

import (
	"bytes"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddybreaker/caddy-breaker/internal/idempotency"
)

// A Subject is an empty store.
type Subject struct {
	Store idempotency.Store
	// Crash ends the store's holds as the death of their process would, and returns
	// a store with the same records.
	Crash func() idempotency.Store
}

// Run runs the checks in parallel, each on a subject of its own.
func Run(t *testing.T, newSubject func(*testing.T) Subject) {
	for name, check := range map[string]func(*rig){
		"a key runs and then has its result": lifecycle,
		"one of many claims wins":            oneWinner,
		"names and callers are apart":        apart,
		"a dead holder leaves unknown":       deadHolder,
		"a claim replaces only what it saw":  replacing,
		"release frees only lost outcomes":   releasing,
		"a full store refuses and keeps":     full,
		"a caller gets a share":              share,
		"records expire and free space":      expiry,
		"a full store empties in the end":    fullUntilExpiry,
		"a held record outlives its TTL":     heldPastTTL,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			check(&rig{t, newSubject(t)})
		})
	}
}

type rig struct {
	*testing.T
	Subject
}

var (
	question = []byte("question\x00\xff")
	answer   = []byte("answer\x00\xff")
)

// claimOf asks for a key in scope 1. Caller 0 is the common namespace.
func claimOf(name, caller byte) idempotency.Claim {
	key := idempotency.Key{Scope: idempotency.Digest{1}, Name: idempotency.Digest{name}, Caller: idempotency.Digest{caller}}
	return idempotency.Claim{Key: key, Data: question, TTL: time.Hour, MaxSize: 1 << 30}
}

func (r *rig) must(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r *rig) eventually(what string, done func() bool) {
	r.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			r.Fatalf("gave up waiting for %s", what)
		}
	}
}

func (r *rig) take(c idempotency.Claim) idempotency.Hold {
	r.Helper()
	hold, record, err := r.Store.Claim(r.Context(), c)
	if hold == nil || err != nil {
		r.Fatalf("claim of %v failed: record %v, error %v", c.Key, record, err)
	}
	return hold
}

func (r *rig) settle(hold idempotency.Hold, state idempotency.State) {
	r.Helper()
	r.must(hold.Settle(idempotency.Record{State: state, Data: answer}))
}

func (r *rig) get(c idempotency.Claim) idempotency.Record {
	r.Helper()
	record, err := r.Store.Get(r.Context(), c.Key)
	r.must(err)
	return record
}

// wantTaken checks what both Get and a claim find.
func (r *rig) wantTaken(c idempotency.Claim, state idempotency.State, data []byte) {
	r.Helper()
	hold, inTheWay, err := r.Store.Claim(r.Context(), c)
	if hold != nil || err != nil {
		r.Fatalf("a claim over state %d got hold %v, error %v", state, hold, err)
	}
	for _, got := range []idempotency.Record{inTheWay, r.get(c)} {
		if got.State != state || !bytes.Equal(got.Data, data) {
			r.Fatalf("got state %d with %.40q, want %d with %.40q", got.State, got.Data, state, data)
		}
	}
}

func (r *rig) wantRefused(c idempotency.Claim, want error) {
	r.Helper()
	if hold, _, err := r.Store.Claim(r.Context(), c); hold != nil || !errors.Is(err, want) || r.get(c).State != idempotency.Free {
		r.Fatalf("got hold %v, error %v; want a free key and %v", hold, err, want)
	}
}

func lifecycle(r *rig) {
	for _, state := range []idempotency.State{idempotency.Answered, idempotency.Unknown, idempotency.TooLarge} {
		c := claimOf(byte(state), 0)
		r.settle(r.take(c), idempotency.Free)
		if got := r.get(c); got.State != idempotency.Free {
			r.Fatalf("a freed key has %v", got)
		}
		hold := r.take(c)
		r.wantTaken(c, idempotency.Running, question)
		r.settle(hold, state)
		r.wantTaken(c, state, answer)
	}
}

func oneWinner(r *rig) {
	var winners atomic.Int64
	var claims sync.WaitGroup
	for i := range 200 {
		claims.Go(func() {
			hold, _, err := r.Store.Claim(r.Context(), claimOf(byte(i%4), 0))
			if hold != nil {
				winners.Add(1)
				err = hold.Settle(idempotency.Record{State: idempotency.Answered, Data: answer})
			}
			if err != nil {
				r.Error(err)
			}
		})
	}
	claims.Wait()
	if winners.Load() != 4 {
		r.Fatalf("4 keys had %d winners", winners.Load())
	}
}

func apart(r *rig) {
	for _, c := range []idempotency.Claim{claimOf(1, 0), claimOf(1, 1), claimOf(1, 2), claimOf(2, 1)} {
		r.settle(r.take(c), idempotency.Answered)
	}
}

func deadHolder(r *rig) {
	running, answered := claimOf(1, 0), claimOf(2, 0)
	r.take(running)
	r.settle(r.take(answered), idempotency.Answered)
	r.Store = r.Crash()
	r.eventually("the holder to be missed", func() bool { return r.get(running).State != idempotency.Running })
	r.wantTaken(running, idempotency.Unknown, question)
	r.wantTaken(answered, idempotency.Answered, answer)
	r.wantRelease(running, idempotency.Released{Freed: 1})
}

func replacing(r *rig) {
	c := claimOf(1, 0)
	r.settle(r.take(c), idempotency.Unknown)
	c.Replaces, c.MaxSize = question, 1
	r.wantTaken(c, idempotency.Unknown, answer)
	c.Replaces = answer
	r.settle(r.take(c), idempotency.TooLarge)
	hold := r.take(c)
	c.Replaces = question
	r.wantTaken(c, idempotency.Running, question)
	r.settle(hold, idempotency.Answered)
	c.Replaces = answer
	r.wantTaken(c, idempotency.Answered, answer)
}

func (r *rig) wantRelease(c idempotency.Claim, want idempotency.Released) {
	r.Helper()
	if got, err := r.Store.Release(r.Context(), c.Key.Name); got != want || err != nil {
		r.Fatalf("release found %+v (error %v), want %+v", got, err, want)
	}
}

func releasing(r *rig) {
	r.wantRelease(claimOf(1, 0), idempotency.Released{})
	r.settle(r.take(claimOf(1, 0)), idempotency.Unknown)
	r.settle(r.take(claimOf(1, 1)), idempotency.TooLarge)
	r.settle(r.take(claimOf(1, 2)), idempotency.Answered)
	r.settle(r.take(claimOf(2, 0)), idempotency.Unknown)
	defer r.settle(r.take(claimOf(1, 3)), idempotency.Free)

	r.wantRelease(claimOf(1, 0), idempotency.Released{Freed: 2, Running: 1, Answered: 1})
	r.settle(r.take(claimOf(1, 0)), idempotency.Free)
	r.settle(r.take(claimOf(1, 1)), idempotency.Free)
	r.wantTaken(claimOf(1, 2), idempotency.Answered, answer)
	r.wantTaken(claimOf(1, 3), idempotency.Running, question)
	r.wantTaken(claimOf(2, 0), idempotency.Unknown, answer)
}

// within is a claim on a scope that has room for so many claims.
func within(room int64, name, caller byte) idempotency.Claim {
	c := claimOf(name, caller)
	c.MaxSize = room * idempotency.SizeOf(question)
	return c
}

func full(r *rig) {
	first := r.take(within(2, 1, 0))
	r.settle(r.take(within(2, 2, 0)), idempotency.Unknown)
	r.wantRefused(within(2, 3, 0), idempotency.ErrFull)
	r.wantRelease(claimOf(2, 0), idempotency.Released{Freed: 1})
	r.settle(r.take(within(2, 3, 0)), idempotency.Free)

	large := bytes.Repeat(answer, 100_000)
	r.must(first.Settle(idempotency.Record{State: idempotency.Answered, Data: large}))
	r.wantRefused(within(2, 3, 0), idempotency.ErrFull)
	r.wantTaken(within(2, 1, 0), idempotency.Answered, large)

	elsewhere := within(2, 4, 0)
	elsewhere.Key.Scope[0]++
	r.settle(r.take(elsewhere), idempotency.Free)
}

func share(r *rig) {
	for name := range byte(5) {
		defer r.settle(r.take(within(10, name, 1)), idempotency.Free)
	}
	r.wantRefused(within(10, 5, 1), idempotency.ErrShareFull)
	r.settle(r.take(within(10, 5, 2)), idempotency.Free)
}

func expiry(r *rig) {
	c := within(2, 1, 1)
	c.TTL = 500 * time.Millisecond
	hold, began := r.take(c), time.Now()
	r.settle(hold, idempotency.Answered)
	r.eventually("the record to expire", func() bool { return r.get(c).State == idempotency.Free })
	if lasted := time.Since(began); lasted < c.TTL {
		r.Fatalf("the record lasted %v of its %v", lasted, c.TTL)
	}
	r.eventually("its space to come back", func() bool {
		hold, _, _ = r.Store.Claim(r.Context(), within(2, 2, 1))
		return hold != nil
	})
	r.settle(hold, idempotency.Free)
	r.settle(r.take(c), idempotency.Free)
}

// The last record expires while claims keep being refused.
func fullUntilExpiry(r *rig) {
	c := within(1, 1, 0)
	c.TTL = 500 * time.Millisecond
	r.settle(r.take(c), idempotency.Answered)
	var hold idempotency.Hold
	r.eventually("the space to come back", func() bool {
		hold, _, _ = r.Store.Claim(r.Context(), within(1, 2, 0))
		return hold != nil
	})
	r.settle(hold, idempotency.Free)
}

func heldPastTTL(r *rig) {
	c := claimOf(1, 0)
	c.TTL = 500 * time.Millisecond
	hold := r.take(c)
	time.Sleep(2 * time.Second)
	r.wantTaken(c, idempotency.Running, question)
	began := time.Now()
	r.settle(hold, idempotency.Answered)
	if got := r.get(c); got.State != idempotency.Answered && time.Since(began) < c.TTL {
		r.Fatalf("a late answer is in state %d", got.State)
	}
}
