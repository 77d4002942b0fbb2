package disk

import (
	"bytes"
	"encoding/binary"
	"hash/crc32"
	"testing"
)

// An entry that passes its checksum is written back byte for byte, and fails it once a byte has changed.
func FuzzEntry(f *testing.F) {
	f.Add((&entry{session: 7, key: claimOf(1, 0).Key, Record: answerOf(9)}).encode()[4:], uint(5), byte(1))
	f.Add(make([]byte, entryHeader-5), uint(0), byte(1))
	f.Fuzz(func(t *testing.T, content []byte, at uint, flip byte) {
		var place slot
		stored := append(binary.BigEndian.AppendUint32(nil, crc32.Checksum(content, castagnoli)), content...)
		e, err := decodeEntry(place[:], stored)
		if whole := len(stored) >= entryHeader; whole != (err == nil) || whole && !bytes.Equal(e.encode(), stored) {
			t.Fatalf("%x reads as %+v, %v", stored, e, err)
		}
		stored[at%uint(len(stored))] ^= flip
		if _, err := decodeEntry(place[:], stored); err == nil && flip != 0 {
			t.Fatalf("%x passes with a changed byte", stored)
		}
	})
}
