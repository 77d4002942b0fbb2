package breaker

import "sync/atomic"

// A census counts a table's records, and can tell of most codes that they have
// none, in a fifth of the time of a lookup. So one failing code doesn't slow the rest.
//
// Its low half is the count. In its high half each record has set the bit of its
// code, and the last one to go clears them all.
type census struct{ word atomic.Uint64 }

const countMask = 1<<32 - 1

// bitOf needn't be a good hash: codes that share a bit only cost a lookup.
func bitOf(code string) uint64 {
	sum := uint(len(code))
	if len(code) > 0 {
		sum += uint(code[len(code)/2]) + uint(code[len(code)-1])
	}
	return 1 << (32 + sum%32)
}

func (c *census) count() int { return int(c.word.Load() & countMask) }

func (c *census) mayHave(code string) bool {
	word := c.word.Load()
	return word != 0 && word&bitOf(code) != 0
}

func (c *census) add(code string) {
	c.word.Add(1) // first, so that no removal takes the table for empty and clears the bit
	c.word.Or(bitOf(code))
}

func (c *census) remove() {
	if word := c.word.Add(^uint64(0)); word&countMask == 0 {
		c.word.CompareAndSwap(word, 0)
	}
}
