// Package circuit is the breaker layer: it picks a request's circuit, asks
// package breaker for a permit, and gives it the verdict.
package circuit

import (
	"iter"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddybreaker/caddy-breaker/breaker"
	"github.com/caddybreaker/caddy-breaker/internal/api"
	"github.com/caddybreaker/caddy-breaker/internal/attempt"
	"github.com/caddybreaker/caddy-breaker/internal/holds"
	"github.com/caddybreaker/caddy-breaker/internal/keys"
	"github.com/caddybreaker/caddy-breaker/internal/refusal"
)

// The reasons of this layer's refusals. Clients can't tell them apart.
var reasonOpen, reasonHeld, reasonRamp = unavailable("circuit_open"), unavailable("held_open"), unavailable("ramping")

func unavailable(name string) *refusal.Reason {
	return refusal.NewReason(name, http.StatusServiceUnavailable, "destination_unavailable",
		"The service is temporarily unavailable. Try again later.")
}

// Settings are one directive's rules for its circuits.
type Settings struct {
	Key     keys.Source
	MaxKeys int
	// Rules are the options of package breaker, but for the bound and the listener.
	Rules []breaker.Option
	Rated bool // Rules has a failure rate
	Judge *attempt.Judge
	// Shadow lets refused requests through. Since Timeout isn't enforced then,
	// the layer watches it.
	Shadow  bool
	Timeout time.Duration
}

// A Place is where a route stands among the rest.
type Place struct {
	attempt.RouteName
	Holds *holds.View
	// Listen returns the options by which the caller follows one of the route's tables.
	Listen func(Table) []breaker.Option
}

// Table tells a route's two sets of circuits apart.
type Table uint8

// The tables. Broken endpoints have their own, so that no client can name one with a key.
const (
	Keys Table = iota
	Pages
)

// A Route is the circuits of one proxy under one directive.
type Route struct {
	Settings
	Place
	*books
	circuits, pages *breaker.Breaker
	shadowClock     *attempt.Clock
}

// books is the state, beside the circuits, that outlives a config.
type books struct {
	learned   func() *learnedCodes
	successes recentSuccesses
	// pageSuccesses is a sample, of at most one request a millisecond, since naming an endpoint is slow.
	pageSuccesses recentSuccesses
	pageNotedAt   atomic.Uint64
	// streamsBreak says that the last failure was a stream that had started well.
	streamsBreak atomic.Bool
	// Verdicts counts admitted requests by verdict, and Refused the others.
	// Under shadow, those are the ones that would have been refused.
	Verdicts [attempt.Failure + 1]atomic.Uint64
	Refused  atomic.Uint64
}

// NewRoute returns a Route that carries on earlier's state, if that is not nil.
func NewRoute(settings Settings, place Place, earlier *Route) (*Route, error) {
	route := &Route{Settings: settings, Place: place, shadowClock: attempt.NewClock(settings.Timeout)}
	makeCircuits, makePages := breaker.New, breaker.New
	if earlier != nil {
		route.books, makeCircuits, makePages = earlier.books, earlier.circuits.With, earlier.pages.With
	} else {
		route.books = &books{learned: sync.OnceValue(newLearnedCodes)}
	}
	rules := append([]breaker.Option{breaker.WithMaxKeys(settings.MaxKeys)}, settings.Rules...)
	var err error
	if route.circuits, err = makeCircuits(slices.Concat(rules, place.Listen(Keys))...); err != nil {
		return nil, err
	}
	route.pages, err = makePages(slices.Concat(rules, place.Listen(Pages))...)
	return route, err
}

// Table returns one of the route's sets of circuits.
func (r *Route) Table(table Table) *breaker.Breaker {
	if table == Pages {
		return r.pages
	}
	return r.circuits
}

// SucceededWithin reports whether a request with key has succeeded in the last d.
func (r *Route) SucceededWithin(key string, d time.Duration) bool { return r.successes.within(key, d) }

// PageSucceededWithin is SucceededWithin for the code of an endpoint.
func (r *Route) PageSucceededWithin(code string, d time.Duration) bool {
	return r.pageSuccesses.within(code, d)
}

// Unguarded returns how many failures went uncounted at max_keys.
func (r *Route) Unguarded() uint64 { return r.circuits.Unguarded() + r.pages.Unguarded() }

// A Circuit is what an operator sees of one. A hold decides its State.
type Circuit struct {
	breaker.Status
	Table Table
	Hold  *api.Hold
}

// Circuit returns one circuit.
func (r *Route) Circuit(table Table, key string) Circuit {
	return r.withHold(Circuit{Status: r.Table(table).Status(key), Table: table})
}

func (r *Route) withHold(c Circuit) Circuit {
	if !r.Holds.Any() {
		return c
	}
	key := c.Code
	if c.Table == Pages {
		key = keyOfPage(c.Code)
	}
	if c.Hold = r.Holds.On(key, c.Code); c.Hold != nil {
		c.Status = breaker.Status{Code: c.Code, State: stateOf(c.Hold), Failures: c.Failures, Cause: c.Cause}
	}
	return c
}

// Circuits yields the route's own circuit, and every other that is held or not healthy.
func (r *Route) Circuits() iter.Seq[Circuit] {
	return func(yield func(Circuit) bool) {
		if !yield(r.Circuit(Keys, "")) {
			return
		}
		for _, table := range []Table{Keys, Pages} {
			for status := range r.Table(table).Unhealthy() {
				if status.Code != "" && !yield(r.withHold(Circuit{Status: status, Table: table})) {
					return
				}
			}
		}
		for _, key := range r.Holds.Keys() {
			if key != "" && r.circuits.Status(key).Healthy() && r.pages.Status(key).Healthy() && !yield(r.Circuit(Keys, key)) {
				return
			}
		}
	}
}

func stateOf(hold *api.Hold) breaker.State {
	if hold.State == holds.Open {
		return breaker.Open
	}
	return breaker.Closed
}

// holdOn returns the hold on a request's circuit, or on its endpoint there.
func (r *Route) holdOn(key string, request *http.Request) *api.Hold {
	if !r.Holds.Any() {
		return nil
	}
	return r.Holds.On(key, pageOf(key, request))
}

// StateOf returns the key and the state of a request's circuit.
func (r *Route) StateOf(request *http.Request) (string, breaker.State) {
	key := r.KeyOf(request)
	if hold := r.holdOn(key, request); hold != nil {
		return key, stateOf(hold)
	}
	return key, r.circuits.State(key)
}

// Reset forgets key's circuit and, unless that is the route's own, those of its
// broken endpoints. It returns how many had anything to forget.
func (r *Route) Reset(key string) int {
	forgotten := 0
	forget := func(table *breaker.Breaker, code string) {
		if table.Reset(code) {
			forgotten++
		}
	}
	forget(r.circuits, key)
	if key == "" {
		return forgotten
	}
	for page := range r.pages.Unhealthy() {
		if page.Code == key || keyOfPage(page.Code) == key {
			forget(r.pages, page.Code)
		}
	}
	return forgotten
}

// ResetAll forgets every circuit, and returns how many had anything to forget.
func (r *Route) ResetAll() int { return r.circuits.ResetAll() + r.pages.ResetAll() }

// KeyOf returns the code of the circuit that a request goes through.
func (r *Route) KeyOf(request *http.Request) string {
	if r.Key.Kind == keys.UpstreamHeader {
		return r.learned().codeFor(siteEndpoint(request), r.circuits)
	}
	return r.Key.Of(request)
}

// pageOf returns the code of the request's endpoint under key.
func pageOf(key string, request *http.Request) string {
	if key == "" {
		return keys.EndpointOf(request)
	}
	return key + " " + keys.EndpointOf(request)
}

var pageCode = regexp.MustCompile(`^(?:(.*?) )??[A-Z]+ [/*]`)

// keyOfPage is the key that pageOf was given.
func keyOfPage(code string) string {
	if match := pageCode.FindStringSubmatch(code); match != nil {
		return match[1]
	}
	return code
}

func siteEndpoint(request *http.Request) string {
	return keys.Shorten(strings.ToLower(request.Host) + " " + keys.EndpointOf(request))
}

// refusing reports whether a circuit would refuse a request now.
func refusing(table *breaker.Breaker, code string) (breaker.Status, bool) {
	if table.Empty() || table.State(code) == breaker.Closed {
		return breaker.Status{}, false
	}
	status := table.Status(code)
	return status, status.State == breaker.Open || status.Probing
}
