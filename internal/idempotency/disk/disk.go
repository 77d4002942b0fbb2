// Package disk keeps idempotency records in a bbolt file.
package disk

import (
	"context"
	"errors"
	"path/filepath"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/caddybreaker/caddy-breaker/internal/idempotency"
)

// FileName is the store's file in its directory.
const FileName = "idempotency.db"

// reopenAfter is how long a failure to open a file stands before the next try.
const reopenAfter = 100 * time.Millisecond

// A Store is one user's handle on a directory. All handles in the process share the
// file, which is open while any of them is, or has a call or a hold under way. So
// requests may come before Open and go on after Close.
type Store struct {
	shared *shared
	log    *zap.Logger
	open   bool
}

// directories has one small entry for each path that the process has used.
var directories sync.Map // path → *shared

// New returns a handle, and touches no file.
func New(dir string, log *zap.Logger) *Store {
	path := filepath.Join(dir, FileName)
	s, _ := directories.LoadOrStore(path, &shared{path: path})
	return &Store{shared: s.(*shared), log: log}
}

// Open keeps the file open until Close, and creates it if there is none. It is no
// error that another process has it: calls fail until that one lets go.
func (s *Store) Open() error {
	if s.open {
		return nil
	}
	_, err := s.shared.acquire(s.log, 0)
	if errors.Is(err, errLocked) {
		s.log.Error("requests with an idempotency key get 503 until the store is free", zap.Error(err))
	} else if err != nil {
		s.shared.release()
		return err
	}
	s.open = true
	return nil
}

// Close undoes Open, if that succeeded.
func (s *Store) Close() {
	if s.open {
		s.open = false
		s.shared.release()
	}
}

// Get implements [idempotency.Store].
func (s *Store) Get(_ context.Context, key idempotency.Key) (idempotency.Record, error) {
	f, err := s.shared.acquire(s.log, reopenAfter)
	defer s.shared.release()
	if err != nil {
		return idempotency.Record{}, err
	}
	return f.get(key)
}

// Claim implements [idempotency.Store].
func (s *Store) Claim(_ context.Context, c idempotency.Claim) (idempotency.Hold, idempotency.Record, error) {
	var taken bool
	var record idempotency.Record
	var refused error
	f, err := s.shared.acquire(s.log, reopenAfter)
	if err == nil {
		err = f.write(&change{claims: true, apply: func(t *tables) (err error) {
			taken, record, refused, err = t.claim(&c)
			return err
		}})
	}
	if err == nil && taken {
		return &hold{s.shared, f, c.Key, c.TTL}, idempotency.Record{}, nil
	}
	s.shared.release()
	return nil, record, errors.Join(err, refused)
}

// Release implements [idempotency.Store].
func (s *Store) Release(_ context.Context, name idempotency.Digest) (found idempotency.Released, err error) {
	f, err := s.shared.acquire(s.log, reopenAfter)
	defer s.shared.release()
	if err != nil {
		return found, err
	}
	err = f.write(&change{apply: func(t *tables) (err error) {
		found, err = t.release(name)
		return err
	}})
	return found, err
}

type hold struct {
	shared *shared
	file   *file
	key    idempotency.Key
	ttl    time.Duration
}

func (h *hold) Settle(r idempotency.Record) error {
	defer h.shared.release()
	return h.file.write(&change{key: h.key, result: &r, apply: func(t *tables) error { return t.settle(h.key, r, h.ttl) }})
}

// shared counts the users of one path.
type shared struct {
	path string

	mu       sync.Mutex
	users    int
	file     *file // nil if it could not be opened
	err      error
	failedAt time.Time
}

// acquire adds a user, even if it fails. A failure younger than patience stands.
func (s *shared) acquire(log *zap.Logger, patience time.Duration) (*file, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.users++
	if s.file == nil && time.Since(s.failedAt) >= patience {
		if s.file, s.err = openFile(s.path, log); s.err != nil {
			s.failedAt = time.Now()
		} else {
			s.failedAt = time.Time{}
		}
	}
	return s.file, s.err
}

func (s *shared) release() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.users--; s.users == 0 && s.file != nil {
		s.file.close()
		s.file = nil
	}
}

var _ idempotency.Store = (*Store)(nil)
