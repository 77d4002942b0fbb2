package disk

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime/debug"
	"syscall"
	"time"

	"go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"
	"go.uber.org/zap"
)

const formatVersion = 1

// What can be wrong with a file. None is ever repaired or replaced.
var (
	errLocked  = errors.New("another process has it open; give each Caddy its own data directory, or share records through Redis")
	errDamaged = errors.New("the file is damaged; restore it, or move it away to forget every key")
	errNewer   = errors.New("the file was written by a newer version; upgrade, or move it away to forget every key")
)

func openFile(path string, log *zap.Logger) (*file, error) {
	var db *bbolt.DB
	err := guarded(func() (err error) {
		if err := createIfMissing(path); err != nil {
			return err
		}
		if err := inspect(path); err != nil {
			return err
		}
		db, err = openBolt(path, bbolt.Options{})
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("idempotency store %s: %w", path, err)
	}
	f := &file{
		db: db, log: log, session: rand.Uint64(),
		changes: make(chan *change, maxBatch), closed: make(chan struct{}),
	}
	go f.run()
	return f, nil
}

func openBolt(path string, options bbolt.Options) (*bbolt.DB, error) {
	options.Timeout, options.FreelistType, options.NoStatistics = time.Nanosecond, bbolt.FreelistMapType, true // one try at the lock
	db, err := bbolt.Open(path, 0o600, &options)
	_, isSystem := errors.AsType[syscall.Errno](err) // flock's and mmap's come without a path
	switch {
	case errors.Is(err, bolterrors.ErrTimeout):
		return nil, errLocked
	case err != nil && !isSystem && options.ReadOnly:
		return nil, fmt.Errorf("%w (%w)", errDamaged, err)
	default:
		return db, err
	}
}

// createIfMissing puts a whole new file in place at once, so that an empty or
// partial one is always a damaged one.
func createIfMissing(path string) error {
	if _, err := os.Lstat(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	dir := filepath.Dir(path)
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	draft := fmt.Sprintf("%s.%x.new", path, rand.Uint64())
	defer func() { _ = os.Remove(draft) }()
	db, err := openBolt(draft, bbolt.Options{})
	if err != nil {
		return err
	}
	err = db.Update(func(tx *bbolt.Tx) error {
		for _, name := range bucketNames {
			if _, err := tx.CreateBucket(name); err != nil {
				return err
			}
		}
		return tx.Bucket(metaBucket).Put(versionKey, binary.BigEndian.AppendUint32(nil, formatVersion))
	})
	if err := errors.Join(err, db.Close()); err != nil {
		return err
	}
	// Unlike Rename, Link can't replace the file of a Caddy that was quicker.
	if err = os.Link(draft, path); err != nil {
		if _, err = os.Lstat(path); err != nil { // a file system without links
			err = os.Rename(draft, path)
		}
	}
	syncDirectory(dir)
	syncDirectory(filepath.Dir(dir))
	return err
}

// syncDirectory does its best: not every system can.
func syncDirectory(path string) {
	if dir, err := os.Open(path); err == nil {
		_ = dir.Sync()
		_ = dir.Close()
	}
}

// inspect reads, without writing, all that opening for writing would stumble over.
// It takes the same time for any number of records.
func inspect(path string) error {
	info, err := os.Stat(path)
	if err != nil {
		return err
	}
	if info.Size() == 0 {
		return fmt.Errorf("%w (it is empty)", errDamaged)
	}
	// If the free list makes this panic, only a shared lock is left behind.
	db, err := openBolt(path, bbolt.Options{ReadOnly: true, PreLoadFreelist: true})
	if err != nil {
		return err
	}
	defer db.Close()
	if info, err = os.Stat(path); err != nil { // now that nobody can be writing
		return err
	}
	return db.View(func(tx *bbolt.Tx) error {
		if tx.Size() > info.Size() {
			return fmt.Errorf("%w (it has been cut short)", errDamaged)
		}
		meta := tx.Bucket(metaBucket)
		if meta == nil || len(meta.Get(versionKey)) != 4 {
			return fmt.Errorf("%w (it has no version)", errDamaged)
		}
		if version := binary.BigEndian.Uint32(meta.Get(versionKey)); version != formatVersion {
			return fmt.Errorf("%w (format %d, not %d)", errNewer, version, formatVersion)
		}
		for _, name := range bucketNames {
			bucket := tx.Bucket(name)
			if bucket == nil {
				return fmt.Errorf("%w (it has no %s)", errDamaged, name)
			}
			bucket.Cursor().First()
		}
		return nil
	})
}

// guarded makes an error of the panic or memory fault with which bbolt meets a bad page.
func guarded(use func() error) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("%w (%v)", errDamaged, cause)
		}
	}()
	return use()
}
