// Package holds keeps the circuits that operators have held open or closed.
// Holds are selectors, so they cover future keys and outlast any config.
package holds

import (
	"crypto/rand"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddybreaker/caddy-breaker/internal/api"
)

// MaxHolds bounds the holds in force. None is ever evicted; one more is refused.
const MaxHolds = 1000

// ErrTooMany is the error of a hold beyond MaxHolds.
var ErrTooMany = fmt.Errorf("there are %d holds already; reset some, or hold a whole route", MaxHolds)

// A Book holds the rules of one Caddy, and keeps them in a file.
type Book struct {
	path string
	// unreadable is why the file couldn't be read. It is then never written.
	unreadable error

	mu    sync.Mutex // for changes
	rules atomic.Pointer[[]Rule]
}

// Load reads the book at path, which need not exist. With an error it returns
// an empty book too, which refuses an operator's changes.
func Load(path string) (*Book, error) {
	rules, err := readFile(path)
	b := &Book{path: path, unreadable: err}
	b.rules.Store(new(settle(rules, time.Now())))
	return b, err
}

// Rules returns every rule, the latest first. The slice must not be changed.
func (b *Book) Rules() []Rule { return *b.rules.Load() }

// Hold adds a hold that starts now. If it can't be stored, nothing changes.
func (b *Book) Hold(hold api.Hold) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	rules := b.with(hold)
	if len(inForce(rules, api.Selector{}, hold.Since)) > MaxHolds {
		return ErrTooMany
	}
	return b.commit(rules)
}

// InForce returns the holds that may apply to the selected circuits, the latest first.
func (b *Book) InForce(selected api.Selector) []api.Hold {
	return inForce(b.Rules(), selected, time.Now())
}

// Names reports whether a hold in force lies within the selected circuits.
func (b *Book) Names(selected api.Selector) bool {
	return slices.ContainsFunc(b.InForce(selected), func(h api.Hold) bool { return selected.Covers(h.Selector) })
}

// Lift frees the selected circuits, and returns from how many holds, and how
// many of those stay for other circuits.
func (b *Book) Lift(selected api.Selector) (lifted, wider int, err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	now, rules := time.Now().UTC(), b.Rules()
	if i := slices.IndexFunc(rules, func(r Rule) bool { return r.State == Lifted && r.Covers(selected) }); i >= 0 {
		rules = rules[:i] // the earlier ones are lifted already
	}
	for _, hold := range inForce(rules, selected, now) {
		if lifted++; !selected.Covers(hold.Selector) {
			wider++
		}
	}
	if lifted == 0 {
		return 0, 0, nil
	}
	rules = b.with(api.Hold{Selector: selected, State: Lifted, Since: now})
	if b.unreadable != nil { // the holds came from a fleet, which keeps this too
		b.rules.Store(&rules)
		return lifted, wider, nil
	}
	return lifted, wider, b.commit(rules)
}

// Merge adds other instances' rules, whose times must be by this one's clock,
// and returns those that are new. They apply even if they can't be stored.
func (b *Book) Merge(theirs []Rule) ([]Rule, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	own := b.Rules()
	isOwn := func(rule Rule) bool {
		_, found := slices.BinarySearchFunc(own, rule, func(a, b Rule) int { return compareAge(b, a) })
		return found
	}
	unknown := slices.DeleteFunc(slices.Clone(theirs), func(r Rule) bool { return isOwn(r) || isMalformed(r) })
	if len(unknown) == 0 {
		return nil, nil
	}
	merged := settle(slices.Concat(own, unknown), time.Now())
	added := slices.DeleteFunc(slices.Clone(merged), isOwn)
	if len(added) == 0 {
		return nil, nil
	}
	b.rules.Store(&merged)
	return added, b.commit(merged)
}

func (b *Book) with(hold api.Hold) []Rule {
	rules := b.Rules()
	// The clock orders actions on instances that can't see each other.
	rule := Rule{hold, uint64(max(hold.Since.UnixMilli(), 0)), rand.Text()[:8]}
	if len(rules) > 0 {
		rule.Sequence = max(rule.Sequence, rules[0].Sequence+1)
	}
	return settle(append(slices.Clone(rules), rule), hold.Since)
}

func (b *Book) commit(rules []Rule) error {
	if b.unreadable != nil {
		return b.unreadable
	}
	if err := writeFile(b.path, rules); err != nil {
		return fmt.Errorf("storing holds: %w", err)
	}
	b.rules.Store(&rules)
	return nil
}
