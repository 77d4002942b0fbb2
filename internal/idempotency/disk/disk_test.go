package disk

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"go.etcd.io/bbolt"
	"go.uber.org/zap"

	"github.com/caddybreaker/caddy-breaker/internal/idempotency"
	"github.com/caddybreaker/caddy-breaker/internal/idempotency/storetest"
	"github.com/caddybreaker/caddy-breaker/internal/testkit"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func open(t *testing.T, dir string) *Store {
	t.Helper()
	s := New(dir, zap.NewNop())
	must(t, s.Open())
	t.Cleanup(s.Close)
	return s
}

func contents(t *testing.T, dir string) []byte {
	t.Helper()
	b, err := os.ReadFile(filepath.Join(dir, FileName))
	must(t, err)
	return b
}

func dirWith(t *testing.T, file []byte) string {
	t.Helper()
	dir := t.TempDir()
	must(t, os.WriteFile(filepath.Join(dir, FileName), file, 0o600))
	return dir
}

func claimOf(n int, ttl time.Duration) idempotency.Claim {
	c := idempotency.Claim{Data: []byte("question"), TTL: ttl, MaxSize: 1 << 30}
	binary.LittleEndian.PutUint32(c.Key.Name[:], uint32(n))
	return c
}

func answerOf(size int) idempotency.Record {
	return idempotency.Record{State: idempotency.Answered, Data: bytes.Repeat([]byte("answer!!"), size/8)}
}

// fill stores answers of 1 KiB for the keys from first on.
func fill(t *testing.T, s *Store, first, n int, ttl time.Duration) {
	t.Helper()
	var all sync.WaitGroup
	for i := range n {
		all.Go(func() {
			hold, _, err := s.Claim(t.Context(), claimOf(first+i, ttl))
			if hold == nil || hold.Settle(answerOf(1<<10)) != nil {
				t.Errorf("key %d was not stored: %v", first+i, err)
			}
		})
	}
	all.Wait()
}

func TestConformance(t *testing.T) {
	t.Parallel()
	storetest.Run(t, func(t *testing.T) storetest.Subject {
		dir := t.TempDir()
		return storetest.Subject{
			Store: open(t, dir),
			Crash: func() idempotency.Store { return open(t, dirWith(t, contents(t, dir))) },
		}
	})
}

func TestAHoldOutlivesItsHandleAndTheLastUserUnlocks(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	s := open(t, dir)
	hold, _, err := s.Claim(t.Context(), claimOf(1, time.Hour))
	must(t, err)
	s.Close()
	if got, err := s.Get(t.Context(), claimOf(1, 0).Key); got.State != idempotency.Running {
		t.Fatalf("after Close: %v, %v", got, err)
	}
	must(t, hold.Settle(answerOf(8)))

	other, err := openBolt(filepath.Join(dir, FileName), bbolt.Options{})
	must(t, err)
	s = open(t, dir)
	if _, err := s.Get(t.Context(), claimOf(1, 0).Key); !errors.Is(err, errLocked) {
		t.Fatalf("beside another user: %v", err)
	}
	must(t, other.Close())
	testkit.Eventually(t, "the store to take the file over", func() bool {
		got, _ := s.Get(t.Context(), claimOf(1, 0).Key)
		return got.State == idempotency.Answered
	})
}

func goodFile(t *testing.T) []byte {
	t.Helper()
	dir := t.TempDir()
	s := open(t, dir)
	fill(t, s, 0, 200, time.Hour)
	s.Close()
	return contents(t, dir)
}

func TestABadFileIsNamedAndLeftAlone(t *testing.T) {
	t.Parallel()
	good, page := goodFile(t), os.Getpagesize()
	edited := func(edit func(*bbolt.Tx) error) []byte {
		dir := dirWith(t, good)
		db, err := bbolt.Open(filepath.Join(dir, FileName), 0o600, nil)
		must(t, err)
		must(t, errors.Join(db.Update(edit), db.Close()))
		return contents(t, dir)
	}
	for name, test := range map[string]struct {
		file []byte
		want error
	}{
		"empty":        {nil, errDamaged},
		"text":         {[]byte("not a database"), errDamaged},
		"no header":    {append(make([]byte, 2*page), good[2*page:]...), errDamaged},
		"header alone": {good[:2*page], errDamaged},
		"cut short":    {good[:1<<20], errDamaged},
		"zeroed":       {append(bytes.Clone(good[:2*page]), make([]byte, len(good))...), errDamaged},
		"foreign":      {edited(func(tx *bbolt.Tx) error { return tx.DeleteBucket(metaBucket) }), errDamaged},
		"newer":        {edited(func(tx *bbolt.Tx) error { return tx.Bucket(metaBucket).Put(versionKey, []byte{0, 0, 0, 2}) }), errNewer},
	} {
		dir := dirWith(t, test.file)
		for range 2 {
			if err := New(dir, zap.NewNop()).Open(); !errors.Is(err, test.want) {
				t.Errorf("%s: got %v, want %v", name, err, test.want)
			}
		}
		if !bytes.Equal(contents(t, dir), test.file) {
			t.Errorf("%s: the file was changed", name)
		}
	}
}

func TestAFlippedBitFailsItsKeyAlone(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	s := open(t, dir)
	fill(t, s, 0, 1, time.Hour)
	s.Close()
	s = open(t, dirWith(t, bytes.ReplaceAll(contents(t, dir), []byte("answer!!"), []byte("answer! "))))
	_, getErr := s.Get(t.Context(), claimOf(0, 0).Key)
	_, _, claimErr := s.Claim(t.Context(), claimOf(0, time.Hour))
	if !errors.Is(getErr, errDamaged) || !errors.Is(claimErr, errDamaged) {
		t.Fatalf("got %v and %v", getErr, claimErr)
	}
	fill(t, s, 1, 10, time.Hour)
}

func TestALostPageFreesNoKey(t *testing.T) {
	t.Parallel()
	good, size := goodFile(t), os.Getpagesize()
	noticed := 0
	for at := 2 * size; at < len(good); at += size {
		page := good[at : at+size]
		if bytes.Count(page, []byte{0}) == size || rand.IntN(4) > 0 && bytes.Contains(page, []byte("answer!!")) {
			continue
		}
		file := bytes.Clone(good)
		clear(file[at : at+size])
		s := New(dirWith(t, file), zap.NewNop())
		err := s.Open()
		for key := 0; key < 200 && err == nil; key++ {
			var got idempotency.Record
			if got, err = s.Get(t.Context(), claimOf(key, 0).Key); err == nil && !bytes.Equal(got.Data, answerOf(1<<10).Data) {
				t.Fatalf("without page %d, key %d is in state %d", at/size, key, got.State)
			}
		}
		s.Close()
		if errors.Is(err, errDamaged) {
			noticed++
		} else {
			must(t, err)
		}
	}
	if noticed == 0 {
		t.Fatal("no damage was noticed")
	}
}

func TestExpiredRecordsGiveTheirPagesBack(t *testing.T) {
	t.Parallel()
	s := open(t, t.TempDir())
	const keys, rounds = 1500, 4
	var size int64
	for round := range rounds {
		fill(t, s, round*keys, keys, time.Millisecond)
		testkit.Eventually(t, "the sweep", func() (empty bool) {
			must(t, s.shared.file.db.View(func(tx *bbolt.Tx) error {
				size = tx.Size()
				empty = tx.Bucket(recordsBucket).Stats().KeyN+tx.Bucket(indexBucket).Stats().KeyN+tx.Bucket(usageBucket).Stats().KeyN == 0
				return nil
			}))
			return empty
		})
	}
	if written := int64(rounds * keys << 10); size-reserveSize >= written {
		t.Fatalf("the file takes %d bytes after records of %d came and went", size, written)
	}
}

func TestAFullDiskTakesTheAnswersUnderWay(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	s := open(t, dir)
	limit := func(size int) {
		must(t, s.shared.file.write(&change{apply: func(t *tables) error {
			t.tx.DB().MaxSize = size
			return nil
		}}))
	}
	var holds []idempotency.Hold
	for key := range 4 {
		hold, _, err := s.Claim(t.Context(), claimOf(key, time.Hour))
		must(t, err)
		holds = append(holds, hold)
	}
	limit(reserveSize + 256<<10)
	wantNoClaim := func() {
		t.Helper()
		if hold, _, err := s.Claim(t.Context(), claimOf(9, time.Hour)); hold != nil || err == nil {
			t.Fatalf("a full disk took a new key: %v", err)
		}
	}
	for _, hold := range holds[:3] {
		must(t, hold.Settle(answerOf(512<<10)))
	}
	wantNoClaim()

	if holds[3].Settle(answerOf(2*reserveSize)) == nil {
		t.Fatal("an answer larger than the disk was stored")
	}
	wantNoClaim()
	if got, err := s.Get(t.Context(), claimOf(3, 0).Key); len(got.Data) != 2*reserveSize {
		t.Fatalf("the unwritten answer is not served: state %d, %v", got.State, err)
	}
	limit(0)
	s.Close()
	if got, err := open(t, dir).Get(t.Context(), claimOf(3, 0).Key); len(got.Data) != 2*reserveSize {
		t.Fatalf("the answer was not written once there was room: state %d, %v", got.State, err)
	}
}
