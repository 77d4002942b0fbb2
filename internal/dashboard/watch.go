package dashboard

import (
	"context"
	"crypto/rand"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/caddybreaker/caddy-breaker/internal/api"
	"github.com/caddybreaker/caddy-breaker/internal/api/client"
)

const (
	// Caddy logs every admin request, so the list is read sparingly: after
	// pollEvery, or after pollSoon if something has happened.
	pollEvery = 3 * time.Second
	pollSoon  = time.Second
	// followFor is how long the history is followed after a page last asked.
	followFor = 15 * time.Second

	keptEvents  = 5000
	shownEvents = 200
)

// A view is all that the page shows. With an Error, the rest is what was last known.
type view struct {
	Version string `json:"version"`
	Address string `json:"address"`
	Error   string `json:"error,omitempty"`
	// AsOf is when the circuits were read and Now is the present, both by Caddy's clock.
	AsOf  time.Time `json:"as_of,omitzero"`
	Now   time.Time `json:"now,omitzero"`
	Redis string    `json:"redis,omitempty"`
	// Circuits are the most urgent but for routes' own, and Omitted counts the rest.
	Circuits []api.Circuit `json:"circuits,omitempty"`
	Omitted  int           `json:"omitted,omitempty"`
	Routes   []route       `json:"routes,omitempty"`
	Traffic  []sample      `json:"traffic,omitempty"`
	Timeline []lane        `json:"timeline,omitempty"`
	Events   []api.Event   `json:"events,omitempty"`
	// OtherHolds decide none of the Circuits and Routes.
	OtherHolds []api.Hold `json:"other_holds,omitempty"`
}

// A watch reads Caddy for all pages at once. It has no clock of its own: when
// no page asks, Caddy is left alone.
type watch struct {
	ctx   context.Context
	caddy *client.Client

	mu             sync.Mutex // held while Caddy is read, so that pages share the answer
	latest         view
	tried, gotList time.Time
	meter          meter
	stopFollowing  *time.Timer

	following sync.Mutex // held by the goroutine that uses follower
	follower  client.Follower

	eventsMu sync.Mutex
	events   []api.Event
	news     bool
}

func newWatch(ctx context.Context, caddy *client.Client) *watch {
	w := &watch{ctx: ctx, caddy: caddy}
	w.follower.OnEvent = func(event api.Event) {
		w.eventsMu.Lock()
		defer w.eventsMu.Unlock()
		w.events, w.news = append(w.events[max(len(w.events)-keptEvents+1, 0):], event), true
	}
	return w
}

// look returns a recent view.
func (w *watch) look() view {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.keepFollowing()
	if events, due := w.due(); due {
		if err := w.refresh(events); err != nil {
			w.latest.Error = err.Error()
		}
		w.latest.Version, w.latest.Address, w.tried = rand.Text(), w.caddy.Address, time.Now()
	}
	latest := w.latest
	if !latest.AsOf.IsZero() {
		latest.Now = latest.AsOf.Add(time.Since(w.gotList))
	}
	return latest
}

// expire makes the next look read Caddy.
func (w *watch) expire() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.tried = time.Time{}
}

func (w *watch) keepFollowing() {
	if w.stopFollowing != nil && w.stopFollowing.Stop() {
		w.stopFollowing.Reset(followFor)
		return
	}
	ctx, cancel := context.WithCancel(w.ctx)
	w.stopFollowing = time.AfterFunc(followFor, cancel)
	go func() {
		w.following.Lock()
		defer w.following.Unlock()
		w.caddy.Follow(ctx, &w.follower)
	}()
}

// due reports whether to read the list, and returns the events that came before it.
func (w *watch) due() ([]api.Event, bool) {
	w.eventsMu.Lock()
	defer w.eventsMu.Unlock()
	// A first rate takes a second reading.
	hurry := w.news || w.latest.Error == "" && len(w.latest.Traffic) == 0
	if age := time.Since(w.tried); age < pollSoon || age < pollEvery && !hurry {
		return nil, false
	}
	w.news = false
	return w.events, true
}

func (w *watch) refresh(events []api.Event) error {
	list, err := w.caddy.Circuits(w.ctx, api.Selector{}, "", client.MaxPage)
	if err != nil {
		return err
	}
	routes := list
	if list.NextOffset != 0 { // a flood of keys must not hide a route
		if routes, err = w.caddy.Circuits(w.ctx, api.Selector{Key: new("")}, "", math.MaxInt32); err != nil {
			return err
		}
	}
	keyed := slices.DeleteFunc(slices.Clone(list.Circuits), func(c api.Circuit) bool { return c.Key == "" })
	own := slices.DeleteFunc(routes.Circuits, func(c api.Circuit) bool { return c.Key != "" })
	omitted := max(list.Total-len(keyed)-len(own), 0)

	list.Circuits = slices.Concat(own, keyed)

	w.gotList = time.Now()
	w.latest = view{
		AsOf: routes.Now, Redis: list.Redis, Circuits: keyed, Omitted: omitted, OtherHolds: list.OtherHolds(),
		Timeline: timeline(events, list.Circuits, omitted > 0),
		Events:   events[max(len(events)-shownEvents, 0):],
	}
	w.latest.Routes, w.latest.Traffic = w.meter.read(own, routes.Now)
	return nil
}
