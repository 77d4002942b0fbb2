package disk

import (
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"time"

	"go.etcd.io/bbolt"
	"go.uber.org/zap"

	"github.com/caddybreaker/caddy-breaker/internal/idempotency"
)

const (
	maxBatch      = 256
	sweepInterval = time.Second
)

// A file is an open store. One goroutine writes to it. Whatever has arrived during
// one commit goes into the next, so many clients share a sync and one waits for nobody.
type file struct {
	db      *bbolt.DB
	log     *zap.Logger
	session uint64
	changes chan *change
	closed  chan struct{}

	// unwritten has the results that the disk would not take. They are served from
	// here, and tried again. No key is claimed meanwhile, which bounds them.
	unwritten sync.Map // idempotency.Key → *change
	behind    error    // why there are any
}

// A change is one caller's part of a commit. It may be applied more than once.
type change struct {
	apply  func(*tables) error
	claims bool
	key    idempotency.Key
	result *idempotency.Record // of a hold on key
	done   chan error
}

func (f *file) get(key idempotency.Key) (record idempotency.Record, err error) {
	if c, ok := f.unwritten.Load(key); ok {
		return *c.(*change).result, nil
	}
	err = guarded(func() error {
		return f.db.View(func(tx *bbolt.Tx) error {
			t := newTables(tx, f.session)
			e, err := t.find(key)
			record = t.recordOf(e)
			return err
		})
	})
	return record, f.named(err)
}

func (f *file) write(c *change) error {
	c.done = make(chan error, 1)
	f.changes <- c
	return f.named(<-c.done)
}

func (f *file) named(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("idempotency store %s: %w", f.db.Path(), err)
}

// close is for the last user, so no change is under way.
func (f *file) close() {
	close(f.changes)
	<-f.closed
}

func (f *file) run() {
	defer close(f.closed)
	sweep := time.NewTimer(0)
	defer sweep.Stop()
	for {
		select {
		case first, open := <-f.changes:
			if !open {
				f.catchUp()
				if err := errors.Join(f.behind, f.db.Close()); err != nil {
					f.log.Error("closing the idempotency store", zap.Error(f.named(err)))
				}
				return
			}
			f.commitBatch(f.gather(first))
		case <-sweep.C:
			f.catchUp()
			sweep.Reset(f.sweep())
		}
	}
}

// gather takes the changes that are waiting. It yields first, which costs an idle
// process nothing, and lets the requests of a busy one get here.
func (f *file) gather(first *change) []*change {
	batch := []*change{first}
	runtime.Gosched()
	for len(f.changes) > 0 && len(batch) < maxBatch {
		batch = append(batch, <-f.changes)
	}
	return batch
}

// sweep returns the time until the next one.
func (f *file) sweep() time.Duration {
	var more bool
	err := f.insist(&change{apply: func(t *tables) (err error) {
		more, err = t.sweep()
		return err
	}})
	switch {
	case err != nil:
		f.log.Error("removing expired idempotency records", zap.Error(f.named(err)))
		return 10 * sweepInterval
	case more:
		return 0
	default:
		return sweepInterval
	}
}

func (f *file) commitBatch(batch []*change) {
	if f.behind == nil && f.commit(batch...) == nil {
		for _, c := range batch {
			c.done <- nil
		}
		return
	}
	// One at a time, so that a damaged record fails only its own key. Results go
	// first: their requests have run.
	for _, c := range slices.DeleteFunc(slices.Clone(batch), isClaim) {
		err := f.insist(c)
		if err != nil && c.result != nil && !errors.Is(err, errDamaged) {
			f.unwritten.Store(c.key, c)
			f.behind = err
		}
		c.done <- err
	}
	diskErr := f.behind
	for _, c := range batch {
		if !c.claims {
			continue
		}
		err := diskErr
		if err == nil {
			if err = f.commit(c); !errors.Is(err, errDamaged) {
				diskErr = err
			}
		}
		c.done <- err
	}
}

func isClaim(c *change) bool { return c.claims }

// insist commits a change, with the reserve's space if the disk has no other.
func (f *file) insist(c *change) error {
	err := f.commit(c)
	if err == nil || errors.Is(err, errDamaged) {
		return err
	}
	for _, r := range reserves {
		_ = f.commit(&change{apply: r.spend}) // the last commit tells whether it helped
	}
	return f.commit(c)
}

func (f *file) catchUp() {
	f.behind = nil
	for key, c := range f.unwritten.Range {
		if err := f.insist(c.(*change)); err != nil {
			f.behind = err
		} else {
			f.unwritten.Delete(key)
		}
	}
}

var errUnchanged = errors.New("nothing to commit")

// commit applies all the changes or none, and syncs only if they changed something.
func (f *file) commit(changes ...*change) error {
	err := guarded(func() error {
		return f.db.Update(func(tx *bbolt.Tx) error {
			t := newTables(tx, f.session)
			for _, c := range changes {
				if err := c.apply(t); err != nil {
					return err
				}
			}
			switch {
			case !t.changed:
				return errUnchanged
			case slices.ContainsFunc(changes, isClaim):
				return t.keepReserves()
			default:
				return nil
			}
		})
	})
	if errors.Is(err, errUnchanged) {
		return nil
	}
	return err
}
