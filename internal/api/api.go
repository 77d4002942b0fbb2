// Package api holds the messages of the admin API, for the server and its clients.
package api

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize/english"
)

// Prefix begins the path of every call.
const Prefix = "/circuit_breaker/"

// A Selector picks circuits. What it leaves out matches everything, and the
// empty key is a route's own circuit.
type Selector struct {
	Breaker *string `json:"breaker,omitempty"`
	Route   *string `json:"route,omitempty"`
	Key     *string `json:"key,omitempty"`
}

func (s Selector) fields() [3]*string { return [...]*string{s.Breaker, s.Route, s.Key} }

// IsEmpty reports whether s leaves everything out.
func (s Selector) IsEmpty() bool { return s == Selector{} }

// Covers reports whether s matches every circuit that other does.
func (s Selector) Covers(other Selector) bool {
	theirs := other.fields()
	for i, own := range s.fields() {
		if own != nil && (theirs[i] == nil || *theirs[i] != *own) {
			return false
		}
	}
	return true
}

// Overlaps reports whether some circuit could match both s and other.
func (s Selector) Overlaps(other Selector) bool {
	theirs := other.fields()
	for i, own := range s.fields() {
		if own != nil && theirs[i] != nil && *theirs[i] != *own {
			return false
		}
	}
	return true
}

// String quotes each value, so that it is safe to print.
func (s Selector) String() string {
	var parts []string
	for i, value := range s.fields() {
		if value != nil {
			parts = append(parts, fmt.Sprintf("%s %q", [...]string{"breaker", "route", "key"}[i], *value))
		}
	}
	if parts == nil {
		return "every circuit"
	}
	return strings.Join(parts, ", ")
}

// CircuitList answers GET circuits.
type CircuitList struct {
	Circuits []Circuit `json:"circuits"`
	// Total counts the selected circuits on all pages.
	Total      int `json:"total"`
	NextOffset int `json:"next_offset,omitempty"`
	// Holds are those in force that may apply to the selected circuits, also where
	// the route has left the config. They come with the first page.
	Holds []Hold `json:"holds,omitempty"`
	// Now is the server's time, for countdowns on a machine with another clock.
	Now time.Time `json:"now"`
	// Redis is "up" or "down" in a fleet.
	Redis string `json:"redis,omitempty"`
}

// OtherHolds returns the holds that decide none of the rows: their route has left
// the config, a later hold overrides them, or their rows were not asked for.
func (l CircuitList) OtherHolds() []Hold {
	others := slices.Clone(l.Holds)
	for _, c := range l.Circuits {
		if c.Hold != nil {
			others = slices.DeleteFunc(others, func(h Hold) bool { return h.Covers(c.Hold.Selector) && c.Hold.Covers(h.Selector) })
		}
	}
	return others
}

// Circuit is one row of a CircuitList.
type Circuit struct {
	Breaker     string `json:"breaker"`
	Route       string `json:"route"`
	Key         string `json:"key"`
	State       string `json:"state"`
	Failures    int    `json:"failures"`
	LastFailure string `json:"last_failure,omitempty"`
	// Cause says in plain words why the circuit is not closed, is held or is ramping up.
	Cause       string    `json:"cause,omitempty"`
	OpenedAt    time.Time `json:"opened_at,omitzero"`
	NextProbeAt time.Time `json:"next_probe_at,omitzero"`
	RampEndsAt  time.Time `json:"ramp_ends_at,omitzero"`
	Hold        *Hold     `json:"hold,omitempty"`
	Shadow      bool      `json:"shadow,omitempty"`
	Totals
}

// Totals are a whole route's counts, on its own circuit's row. They only grow.
type Totals struct {
	Succeeded uint64 `json:"succeeded,omitempty"`
	Failed    uint64 `json:"failed,omitempty"`
	Refused   uint64 `json:"refused,omitempty"`
	Unguarded uint64 `json:"unguarded,omitempty"`
}

// Hold keeps the selected circuits in one state. It answers POST open and POST close.
type Hold struct {
	Selector
	// State is "open" or "closed".
	State  string    `json:"state"`
	Reason string    `json:"reason,omitempty"`
	Since  time.Time `json:"since"`
	// Until is zero for a hold that lasts until a reset.
	Until time.Time `json:"until,omitzero"`
}

// HoldRequest is the body of POST open and POST close.
type HoldRequest struct {
	Selector
	// For is a duration, such as "10m".
	For    *string `json:"for,omitempty"`
	Reason string  `json:"reason,omitempty"`
}

// ResetRequest is the body of POST reset.
type ResetRequest struct {
	Selector
	All bool `json:"all,omitempty"`
}

// ResetAnswer counts the circuits that had anything to forget, and the holds lifted.
type ResetAnswer struct {
	Reset  int `json:"reset"`
	Lifted int `json:"lifted,omitempty"`
	// Wider counts those of the lifted holds that reach beyond the selector, and stay in force there.
	Wider int `json:"wider,omitempty"`
}

// String says what follows the word "reset".
func (a ResetAnswer) String() string {
	words := english.Plural(a.Reset, "circuit", "")
	if whole := a.Lifted - a.Wider; whole > 0 {
		words += " and lifted " + english.Plural(whole, "hold", "")
	}
	if a.Wider > 0 {
		words += " and made an exception to " + english.Plural(a.Wider, "hold", "") + ", still in force for any other circuits"
	}
	return words
}

// ReleaseRequest is the body of POST release.
type ReleaseRequest struct {
	Selector
	IdempotencyKey string `json:"idempotency_key"`
}

// ReleaseAnswer counts the records that were freed.
type ReleaseAnswer struct {
	Released int `json:"released"`
}

// History answers GET history, oldest first. With follow=true the answer is
// one Event per line instead.
type History struct {
	Events []Event `json:"events"`
}

// An Event is a transition or an operator's action.
type Event struct {
	// ID grows with each event of one Caddy process.
	ID   uint64    `json:"id"`
	Time time.Time `json:"time"`
	// Name is one of the Event constants.
	Name string `json:"event"`
	Selector
	Cause  string `json:"cause"`
	Shadow bool   `json:"shadow,omitempty"`
}

// The names of events, in the history and the log.
const (
	EventOpened     = "circuit_opened"
	EventHalfOpened = "circuit_half_opened"
	EventClosed     = "circuit_closed"
	EventReset      = "reset"
	EventHeldOpen   = "held_open"
	EventHeldClosed = "held_closed"
	EventReleased   = "released"
)
