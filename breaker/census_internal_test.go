package breaker

import (
	"strconv"
	"sync"
	"testing"
)

// Each worker has one record at most, so the census is often about to be cleared.
func TestCensusNeverMissesARecord(t *testing.T) {
	var c census
	var group sync.WaitGroup
	for range 3 {
		group.Go(func() {
			for i := range 50_000 {
				code := strconv.Itoa(i)
				if c.add(code); !c.mayHave(code) {
					t.Errorf("missed the record of %q", code)
					return
				}
				c.remove()
			}
		})
	}
	group.Wait()
	if c.count() != 0 || c.mayHave("1") {
		t.Errorf("an empty census holds %#x", c.word.Load())
	}
}
