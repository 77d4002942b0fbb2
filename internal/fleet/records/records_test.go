package records_test

import (
	"encoding/hex"
	"strings"
	"testing"
	"time"

	"github.com/caddybreaker/caddy-breaker/internal/fleet/link"
	"github.com/caddybreaker/caddy-breaker/internal/fleet/records"
	"github.com/caddybreaker/caddy-breaker/internal/idempotency"
	"github.com/caddybreaker/caddy-breaker/internal/idempotency/storetest"
	"github.com/caddybreaker/caddy-breaker/internal/testkit"
)

func newStore(t *testing.T, redis *testkit.Redis) (*records.Store, *link.Link) {
	t.Helper()
	l, err := link.New(redis.URL(), "test")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(l.Close)
	return records.New(l, func() bool { return false }), l
}

func TestStoreKeepsTheContract(t *testing.T) {
	t.Parallel()
	storetest.Run(t, func(t *testing.T) storetest.Subject {
		redis := testkit.StartRedis(t)
		store, l := newStore(t, redis)
		return storetest.Subject{Store: store, Crash: func() idempotency.Store {
			l.Close()
			other, _ := newStore(t, redis)
			return other
		}}
	})
}

func claimOf(name byte) idempotency.Claim {
	return idempotency.Claim{Key: idempotency.Key{Name: idempotency.Digest{name}}, Data: []byte("question"), TTL: time.Hour, MaxSize: 1 << 20}
}

func take(t *testing.T, store *records.Store, name byte) idempotency.Hold {
	t.Helper()
	hold, _, err := store.Claim(t.Context(), claimOf(name))
	if hold == nil {
		t.Fatalf("the claim failed: %v", err)
	}
	return hold
}

func stateOf(t *testing.T, store *records.Store, name byte) idempotency.State {
	t.Helper()
	record, err := store.Get(t.Context(), claimOf(name).Key)
	if err != nil {
		t.Fatal(err)
	}
	return record.State
}

var answer = idempotency.Record{State: idempotency.Answered, Data: []byte("answer")}

func TestRedisThatEvictsOrIsFullTakesNoNewKeyAndFinishesTheOld(t *testing.T) {
	t.Parallel()
	for want, setting := range map[string][2]string{"noeviction": {"maxmemory-policy", "volatile-lru"}, "OOM": {"maxmemory", "1"}} {
		redis := testkit.StartRedis(t)
		store, _ := newStore(t, redis)
		running := take(t, store, 1)
		redis.Do("CONFIG", "SET", setting[0], setting[1])

		if hold, _, err := store.Claim(t.Context(), claimOf(2)); hold != nil || err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("with %v a claim got %v, %v", setting, hold, err)
		}
		if err := running.Settle(answer); err != nil || stateOf(t, store, 1) != idempotency.Answered {
			t.Errorf("with %v the answer was not stored: %v", setting, err)
		}
	}
}

func TestLiveHolderOutlastsItsLease(t *testing.T) {
	t.Parallel()
	store, _ := newStore(t, testkit.StartRedis(t))
	take(t, store, 1)
	time.Sleep(6 * time.Second)
	if state := stateOf(t, store, 1); state != idempotency.Running {
		t.Fatalf("the record is in state %d", state)
	}
}

func TestWhatRedisMissedIsMadeUpFor(t *testing.T) {
	t.Parallel()
	redis := testkit.StartRedis(t, "--appendonly", "yes", "--appendfsync", "always")
	store, _ := newStore(t, redis)
	running := take(t, store, 1)
	redis.Kill()
	if running.Settle(answer) == nil {
		t.Fatal("settled without Redis")
	}
	redis.Restart()
	testkit.Eventually(t, "the answer to be stored", func() bool {
		record, _ := store.Get(t.Context(), claimOf(1).Key)
		return record.State == idempotency.Answered
	})

	thaw := testkit.Freeze(t, redis.PID())
	if _, _, err := store.Claim(t.Context(), claimOf(2)); err == nil {
		t.Fatal("claimed without Redis")
	}
	thaw()
	testkit.Eventually(t, "the late claim to be withdrawn", func() bool { return stateOf(t, store, 2) == idempotency.Free })
}

// Whatever a record's fields hold, its key doesn't run again and its data comes back as it is.
func FuzzRecordInRedis(f *testing.F) {
	for _, state := range []string{"1", "2", "3", "4", "5", "00", "256", ""} {
		f.Add(state, "0", []byte("data\x00\xff"))
	}
	f.Add("1", "soon", []byte{})
	redis, claim := testkit.StartRedis(f), claimOf(1)
	l, err := link.New(redis.URL(), "test")
	if err != nil {
		f.Fatal(err)
	}
	f.Cleanup(l.Close)
	store := records.New(l, func() bool { return false })
	name := l.Key("idempotency:record:" + hex.EncodeToString(claim.Key.Name[:]) + ":" + hex.EncodeToString(claim.Key.Caller[:]))

	f.Fuzz(func(t *testing.T, state, lease string, data []byte) {
		if state == "0" {
			return // stands for no record
		}
		if err := redis.Client.HSet(t.Context(), name, "state", state, "lease", lease, "data", data).Err(); err != nil {
			t.Fatal(err)
		}
		hold, inTheWay, err := store.Claim(t.Context(), claim)
		if hold != nil {
			t.Fatalf("state %q let the key run again", state)
		}
		if err == nil && (inTheWay.State == idempotency.Free || string(inTheWay.Data) != string(data)) {
			t.Fatalf("state %q with %q reads as %d with %q", state, data, inTheWay.State, inTheWay.Data)
		}
	})
}
