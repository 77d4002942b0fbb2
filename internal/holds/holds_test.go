package holds_test

import (
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddybreaker/caddy-breaker/internal/api"
	"github.com/caddybreaker/caddy-breaker/internal/holds"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func newBook(t *testing.T) (*holds.Book, string) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "sub", "holds.json")
	return must(holds.Load(path)), path
}

var wholeRoute = api.Selector{Route: new("/api/*")}

func onKey(key string) api.Selector { return api.Selector{Route: new("/api/*"), Key: &key} }

func hold(t *testing.T, b *holds.Book, s api.Selector, state string, length time.Duration) {
	t.Helper()
	h := api.Hold{Selector: s, State: state, Since: time.Now()}
	if length > 0 {
		h.Until = h.Since.Add(length)
	}
	if err := b.Hold(h); err != nil {
		t.Fatal(err)
	}
}

// states lists the holds on the keys a, b and c.
func states(b *holds.Book) string {
	view := b.View("example.com", "/api/*")
	var states []string
	for _, key := range []string{"a", "b", "c"} {
		if h := view.On(key); h != nil && view.Any() {
			states = append(states, h.State)
		} else {
			states = append(states, "-")
		}
	}
	return strings.Join(states, " ")
}

func expect(t *testing.T, b *holds.Book, want string) {
	t.Helper()
	if got := states(b); got != want {
		t.Fatalf("holds are %q, want %q", got, want)
	}
}

func TestTheLatestHoldAppliesUntilItEndsOrIsLifted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, path := newBook(t)
		hold(t, b, onKey("a"), holds.Open, 0)
		hold(t, b, wholeRoute, holds.Closed, time.Minute)
		expect(t, b, "closed closed closed")
		time.Sleep(time.Minute)
		expect(t, b, "open - -")

		hold(t, b, wholeRoute, holds.Open, 0)
		hold(t, b, onKey("b"), holds.Closed, time.Minute)
		if first, second := lift(b, onKey("c")), lift(b, onKey("c")); first != 1 || second != 0 {
			t.Errorf("lifted %d and then %d, want 1 and 0", first, second)
		}
		expect(t, must(holds.Load(path)), "open closed -")

		time.Sleep(365 * 24 * time.Hour)
		b = must(holds.Load(path))
		expect(t, b, "open open -")
		lift(b, wholeRoute)
		expect(t, b, "- - -")
		if b.View("example.com", "/api/*").Any() {
			t.Error("a route without holds has to look for them")
		}

		time.Sleep(365 * 24 * time.Hour)
		if rules := must(holds.Load(path)).Rules(); len(rules) != 0 {
			t.Errorf("spent rules stay: %+v", rules)
		}
	})
}

func TestBooksAgreeWhateverTheOrderOfMerging(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	selectors := []api.Selector{wholeRoute, onKey("a"), onKey("b"), {Key: new("a")}, {Breaker: new("example.com")}}
	books := make([]*holds.Book, 3)
	for i := range books {
		books[i], _ = newBook(t)
	}
	for range 20 {
		for range 6 {
			b, s := books[random.IntN(3)], selectors[random.IntN(len(selectors))]
			switch random.IntN(4) {
			case 0:
				lift(b, s)
			case 1:
				must(b.Merge(books[random.IntN(3)].Rules()))
			default:
				hold(t, b, s, []string{holds.Open, holds.Closed}[random.IntN(2)], time.Duration(random.IntN(2))*time.Hour)
			}
		}
		before := [][]holds.Rule{books[0].Rules(), books[1].Rules(), books[2].Rules()}
		for _, b := range books {
			for _, i := range random.Perm(3) {
				must(b.Merge(before[i]))
			}
			expect(t, b, states(books[0]))
			if added := must(b.Merge(slices.Concat(before...))); len(added) > 0 {
				t.Fatalf("merging again added %+v", added)
			}
		}
	}
}

func TestOneHoldTooManyIsRefused(t *testing.T) {
	b, _ := newBook(t)
	rules := make([]holds.Rule, holds.MaxHolds)
	for i := range rules {
		rules[i] = holds.Rule{Hold: api.Hold{Selector: onKey(strconv.Itoa(i)), State: holds.Open}, Origin: strconv.Itoa(i)}
	}
	must(b.Merge(rules))
	if err := b.Hold(api.Hold{Selector: onKey("a"), State: holds.Open, Since: time.Now()}); !errors.Is(err, holds.ErrTooMany) {
		t.Fatalf("got %v", err)
	}
	expect(t, b, "- - -")
}

func TestVersion1StillOpens(t *testing.T) {
	view := must(holds.Load("testdata/version1.json")).View("example.com", "/api/*")
	if h := view.On(""); h == nil || h.State != holds.Open || h.Reason != "database migration" || h.Until.Year() != 2127 || view.On("acme") != nil {
		t.Errorf("got %+v, and %+v for the lifted key", h, view.On("acme"))
	}
}

func TestAFleetsHoldCanBeLiftedBesideAFileThatCannotBeRead(t *testing.T) {
	peer, _ := newBook(t)
	hold(t, peer, wholeRoute, holds.Open, 0)
	b, err := holds.Load(t.TempDir())
	if _, mergeErr := b.Merge(peer.Rules()); err == nil || mergeErr == nil {
		t.Fatalf("a directory was taken for the file: %v, %v", err, mergeErr)
	}
	expect(t, b, "open open open")
	lift(b, wholeRoute)
	expect(t, b, "- - -")
}

func FuzzAFileThatCannotBeReadIsNeverOverwritten(f *testing.F) {
	for _, seed := range []string{"", "{", `{"rules":[]}`, `{"version":2,"rules":{}}`, `{"version":1,"rules":[{}]}`} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, content string) {
		path := filepath.Join(t.TempDir(), "holds.json")
		if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
		b, loadErr := holds.Load(path)
		holdErr := b.Hold(api.Hold{Selector: wholeRoute, State: holds.Open, Since: time.Now()})
		if loadErr == nil {
			expect(t, b, "open open open")
		} else if !strings.Contains(loadErr.Error(), path) || holdErr == nil || string(must(os.ReadFile(path))) != content {
			t.Fatalf("load: %v; hold: %v", loadErr, holdErr)
		}
	})
}

func lift(b *holds.Book, selected api.Selector) int {
	lifted, _, err := b.Lift(selected)
	return must(lifted, err)
}
