package disk

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"slices"
	"time"

	"go.etcd.io/bbolt"

	"github.com/caddybreaker/caddy-breaker/internal/idempotency"
)

// Records lie in order of expiry, so a commit adds them to a few pages at one end
// and the sweep takes them from the other. Only the small index is written at
// random, once for each key. docs/idempotency.md has the layout.
var (
	metaBucket    = []byte("meta")
	recordsBucket = []byte("records") // slot → entry
	indexBucket   = []byte("index")   // name, caller → slot
	usageBucket   = []byte("usage")   // scope, or scope and caller → bytes
	bucketNames   = [][]byte{metaBucket, recordsBucket, indexBucket, usageBucket}

	versionKey = []byte("version")
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// A slot is a record's place: when it expires, and a serial number.
type slot [16]byte

func (s slot) expiry() int64 { return int64(binary.BigEndian.Uint64(s[:])) }

// An entry is a record as it is stored.
type entry struct {
	slot    slot
	key     idempotency.Key
	session uint64 // of the file's opening that wrote it
	idempotency.Record
}

const entryHeader = 4 + 1 + 8 + 3*16

func (e *entry) encode() []byte {
	b := append(make([]byte, 4, entryHeader+len(e.Data)), byte(e.State))
	b = binary.BigEndian.AppendUint64(b, e.session)
	b = append(append(append(append(b, e.key.Scope[:]...), e.key.Name[:]...), e.key.Caller[:]...), e.Data...)
	binary.BigEndian.PutUint32(b, crc32.Checksum(b[4:], castagnoli))
	return b
}

var errBadRecord = fmt.Errorf("%w (a record is missing or fails its checksum)", errDamaged)

// decodeEntry returns an entry whose Data is valid until the transaction ends.
func decodeEntry(at, b []byte) (*entry, error) {
	if len(at) != len(slot{}) || len(b) < entryHeader || binary.BigEndian.Uint32(b) != crc32.Checksum(b[4:], castagnoli) {
		return nil, errBadRecord
	}
	return &entry{
		slot: slot(at), session: binary.BigEndian.Uint64(b[5:]),
		key:    idempotency.Key{Scope: idempotency.Digest(b[13:]), Name: idempotency.Digest(b[29:]), Caller: idempotency.Digest(b[45:])},
		Record: idempotency.Record{State: idempotency.State(b[4]), Data: b[entryHeader:]},
	}, nil
}

func indexKey(key idempotency.Key) []byte { return slices.Concat(key.Name[:], key.Caller[:]) }

// tables is the file as one transaction sees it.
type tables struct {
	tx             *bbolt.Tx
	records, index *bbolt.Bucket
	session        uint64
	now            int64 // Unix milliseconds
	changed        bool
}

func newTables(tx *bbolt.Tx, session uint64) *tables {
	t := &tables{tx: tx, records: tx.Bucket(recordsBucket), index: tx.Bucket(indexBucket), session: session, now: time.Now().UnixMilli()}
	t.records.FillPercent = 0.9
	return t
}

// find returns the key's entry, expired or not, or nil.
func (t *tables) find(key idempotency.Key) (*entry, error) {
	at := t.index.Get(indexKey(key))
	if at == nil {
		return nil, nil
	}
	e, err := decodeEntry(at, t.records.Get(at))
	if err == nil && (e.key.Name != key.Name || e.key.Caller != key.Caller) {
		return nil, errBadRecord
	}
	return e, err
}

// stateOf says what an entry means now. The file's lock proves that the holders
// of any other session are dead.
func (t *tables) stateOf(e *entry) idempotency.State {
	switch {
	case e == nil:
		return idempotency.Free
	case e.State == idempotency.Running && e.session == t.session:
		return idempotency.Running
	case e.slot.expiry() <= t.now:
		return idempotency.Free
	case e.State == idempotency.Running:
		return idempotency.Unknown
	default:
		return e.State
	}
}

func (t *tables) recordOf(e *entry) idempotency.Record {
	state := t.stateOf(e)
	if state == idempotency.Free {
		return idempotency.Record{}
	}
	return idempotency.Record{State: state, Data: bytes.Clone(e.Data)}
}

// put stores a record for at least ttl, in place of old if that isn't nil. A new
// slot has a little time to spare, so that an answer can stay in its claim's.
func (t *tables) put(old *entry, key idempotency.Key, r idempotency.Record, ttl time.Duration) error {
	e := entry{key: key, session: t.session, Record: r}
	growth := idempotency.SizeOf(r.Data)
	if old != nil {
		e.slot, growth = old.slot, growth-idempotency.SizeOf(old.Data)
	}
	if expiry := t.now + ttl.Milliseconds() + 1; e.slot.expiry() < expiry {
		if old != nil {
			if err := t.records.Delete(old.slot[:]); err != nil {
				return err
			}
		}
		serial, err := t.records.NextSequence()
		if err != nil {
			return err
		}
		binary.BigEndian.PutUint64(e.slot[:], uint64(expiry+min(ttl/10, time.Minute).Milliseconds()))
		binary.BigEndian.PutUint64(e.slot[8:], serial)
		if err := t.index.Put(indexKey(key), e.slot[:]); err != nil {
			return err
		}
	}
	if err := t.records.Put(e.slot[:], e.encode()); err != nil {
		return err
	}
	return t.account(key, growth)
}

func (t *tables) remove(e *entry) error {
	if err := t.index.Delete(indexKey(e.key)); err != nil {
		return err
	}
	if err := t.records.Delete(e.slot[:]); err != nil {
		return err
	}
	return t.account(e.key, -idempotency.SizeOf(e.Data))
}

func callerAccount(key idempotency.Key) []byte { return slices.Concat(key.Scope[:], key.Caller[:]) }

func (t *tables) used(account []byte) int64 {
	n, _ := binary.Varint(t.tx.Bucket(usageBucket).Get(account))
	return n
}

func (t *tables) account(key idempotency.Key, growth int64) error {
	t.changed = true
	accounts := [][]byte{key.Scope[:]}
	if key.Caller != (idempotency.Digest{}) {
		accounts = append(accounts, callerAccount(key))
	}
	usage := t.tx.Bucket(usageBucket)
	for _, account := range accounts {
		var err error
		if used := t.used(account) + growth; used > 0 {
			err = usage.Put(account, binary.AppendVarint(nil, used))
		} else {
			err = usage.Delete(account)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
