package idempotency

import (
	"context"
	"errors"
	"time"
)

// A Store keeps the records of idempotency keys. Each method is one atomic step,
// safe for concurrent use, and times are durations on the store's own clock.
// Package storetest checks an implementation.
//
// A store never drops a record before its time. If it can't promise that, or
// can't tell, it returns an error. It bounds its own waits: ctx may have no deadline.
type Store interface {
	// Get returns the key's record, whose State is Free if there is none.
	Get(ctx context.Context, key Key) (Record, error)

	// Claim takes a key that is Free, or that has a record which c replaces, and
	// returns a Hold once the record {Running, c.Data} would survive a crash.
	// Otherwise it changes nothing, and returns a nil Hold with the record in the
	// way, or, for a Free key, the error of [Claim.Fits].
	// After any other error the key may be left Unknown.
	Claim(ctx context.Context, c Claim) (Hold, Record, error)

	// Release frees the records with that [Key.Name], of every caller, whose
	// state is [State.Releasable], and counts the others.
	Release(ctx context.Context, name Digest) (Released, error)
}

// A Hold is the right to run a key's request. The store keeps it alive, however
// long that takes, and the record stays Running and doesn't expire meanwhile.
// The record of a holder that dies becomes Unknown, never Free, and lasts at
// least the TTL from the claim.
type Hold interface {
	// Settle ends the hold, and is called exactly once. State Free deletes the
	// record. Answered, Unknown and TooLarge replace it, whatever space is left, for
	// the claim's TTL from now or a little longer. A holder that was taken for dead
	// still settles, unless the key has been released or claimed since.
	//
	// Settle returns once the change would survive a crash. After an error the key
	// is Running or Unknown, or has the new record.
	Settle(r Record) error
}

// A Digest is a hash that stands for a text.
type Digest [16]byte

// A Key names a record.
type Key struct {
	// Scope is the breaker, whose records share one MaxSize.
	Scope Digest
	// Name is the idempotency key together with the scope.
	Name Digest
	// Caller is the namespace, and zero for the common one.
	Caller Digest
}

// State is how far a key's request got. The numbers are stored.
type State uint8

// The states of a key.
const (
	Free     State = iota // there is no record
	Running               // a live holder has it
	Answered              // the answer is stored
	Unknown               // the upstream may have run it
	TooLarge              // the upstream ran it, and its answer could not be kept
)

// Releasable reports whether the request is over and has left no answer to replay.
func (s State) Releasable() bool { return s == Unknown || s == TooLarge }

// A Record is what a store knows of a key.
type Record struct {
	State State
	// Data is opaque to the store. Neither side changes it after passing it on.
	Data []byte
}

// recordOverhead is what a record counts for beyond its data.
const recordOverhead = 200

// SizeOf returns the space that a record with this data counts for.
func SizeOf(data []byte) int64 { return int64(len(data)) + recordOverhead }

// A Claim asks for a key.
type Claim struct {
	Key  Key
	Data []byte
	// Replaces, unless empty, also takes the key from a Releasable record that has
	// exactly this data. That needs no free space.
	Replaces []byte
	TTL      time.Duration
	MaxSize  int64
}

// The errors of a claim that doesn't fit.
var (
	ErrFull      = errors.New("the idempotency store is full: raise max_size or shorten the TTL")
	ErrShareFull = errors.New("a caller has used up its share of the idempotency store")
)

// Fits checks a new record against the space that its scope's records take, and
// those of its caller among them. A caller may hold no more than it leaves free,
// so one alone gets half, and there is room for the next. Expired records must
// stop counting within seconds.
func (c *Claim) Fits(scopeUsed, callerUsed int64) error {
	size := SizeOf(c.Data)
	switch left := c.MaxSize - scopeUsed - size; {
	case left < 0:
		return ErrFull
	case c.Key.Caller != Digest{} && callerUsed+size > left:
		return ErrShareFull
	default:
		return nil
	}
}

// Released counts the records that a release found.
type Released struct {
	Freed    int
	Running  int
	Answered int
}

// Count adds a record that a release found in this state.
func (r *Released) Count(s State) {
	switch s {
	case Unknown, TooLarge:
		r.Freed++
	case Running:
		r.Running++
	case Answered:
		r.Answered++
	case Free:
	}
}

// WhyNone says why nothing was freed, and is empty if something was.
func (r Released) WhyNone() string {
	switch {
	case r.Freed > 0:
		return ""
	case r.Running > 0:
		return "the request with this idempotency key is still running"
	case r.Answered > 0:
		return "this idempotency key has a stored answer, so its outcome is known"
	default:
		return "there is no record of this idempotency key"
	}
}
