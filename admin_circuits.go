package caddybreaker

import (
	"cmp"
	"math"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/caddybreaker/caddy-breaker/breaker"
	"github.com/caddybreaker/caddy-breaker/internal/api"
	"github.com/caddybreaker/caddy-breaker/internal/circuit"
)

const (
	defaultPageSize = 100
	maxPageSize     = 1000
)

// statesByUrgency is the order of the list.
var statesByUrgency = []breaker.State{breaker.Open, breaker.HalfOpen, breaker.Closed}

// listed is a circuit's place in the list. It is small because there may be 100,000.
type listed struct {
	urgency, route int32
	key            string
	table          circuit.Table
}

func compareListed(a, b listed) int {
	if a.urgency != b.urgency || a.route != b.route {
		return int(cmp.Or(a.urgency-b.urgency, a.route-b.route))
	}
	return cmp.Or(strings.Compare(a.key, b.key), cmp.Compare(a.table, b.table))
}

func serveCircuits(w http.ResponseWriter, r *http.Request) error {
	limit, offset, states := defaultPageSize, 0, statesByUrgency
	selector, err := readQuery(r, map[string]parameter{
		"limit":  wholeNumber(&limit, 1, maxPageSize),
		"offset": wholeNumber(&offset, 0, math.MaxInt32-maxPageSize),
		"state": func(value string) string {
			i := slices.IndexFunc(states, func(s breaker.State) bool { return isWord(strings.ReplaceAll(value, "-", "_"), s.String()) })
			if i < 0 {
				return "open, half_open or closed"
			}
			states = states[i : i+1]
			return ""
		},
	})
	if err != nil {
		return err
	}
	app, selected, err := selectRoutes(selector)
	if err != nil {
		return err
	}

	size := 0
	for _, route := range selected {
		size += route.circuits.Table(circuit.Keys).Len() + 1
	}
	all := make([]listed, 0, size) // growing it would cost as much as the walk
	for i, route := range selected {
		for c := range route.circuits.Circuits() {
			if (selector.Key == nil || *selector.Key == c.Code) && slices.Contains(states, c.State) {
				urgency := slices.Index(statesByUrgency, c.State)
				if c.Healthy() && c.Hold == nil {
					urgency++
				}
				all = append(all, listed{int32(urgency), int32(i), c.Code, c.Table})
			}
		}
	}

	list := api.CircuitList{Circuits: []api.Circuit{}, Total: len(all), Now: forPeople(time.Now()), Redis: app.redisState()}
	if app != nil && offset == 0 {
		list.Holds = app.process.holds.InForce(selector)
	}
	from, to := min(offset, len(all)), min(offset+limit, len(all))
	if to < len(all) {
		list.NextOffset = to
	}
	sortRange(all, from, to)
	for _, l := range all[from:to] {
		route := selected[l.route]
		list.Circuits = append(list.Circuits, route.rowOf(route.circuits.Circuit(l.table, l.key)))
	}
	return writeJSON(w, list)
}

// sortRange puts in all[from:to] what sorting would, in linear time: it is a
// quicksort that skips the parts outside. Hashing has put the input in random order.
func sortRange(all []listed, from, to int) {
	if to <= 0 || from >= len(all) {
		return
	}
	if len(all) <= 2*maxPageSize {
		slices.SortFunc(all, compareListed)
		return
	}
	last := len(all) - 1
	all[last/2], all[last] = all[last], all[last/2]
	pivot := 0
	for i := range last {
		if compareListed(all[i], all[last]) < 0 {
			all[i], all[pivot] = all[pivot], all[i]
			pivot++
		}
	}
	all[pivot], all[last] = all[last], all[pivot]
	sortRange(all[:pivot], from, to)
	sortRange(all[pivot+1:], from-pivot-1, to-pivot-1)
}

func (r *route) rowOf(c circuit.Circuit) api.Circuit {
	row := api.Circuit{
		Breaker: r.breaker, Route: r.label, Key: c.Code, State: c.State.String(),
		Failures: c.Failures, LastFailure: c.Cause, Hold: c.Hold, Shadow: r.circuits.Shadow,
		OpenedAt: forPeople(c.OpenedAt), NextProbeAt: forPeople(c.NextProbe), RampEndsAt: forPeople(c.RampEnds),
	}
	switch {
	case c.Hold != nil:
		row.Cause = describeHold(c.Hold, "")
	case c.State != breaker.Closed:
		row.Cause = c.Explain()
	case !c.RampEnds.IsZero():
		row.Cause = "ramping up, so some requests are refused"
	}
	if c.Code == "" {
		row.Totals = r.totals()
	}
	return row
}

func forPeople(t time.Time) time.Time { return t.UTC().Truncate(time.Millisecond) }
