package cli

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/caddybreaker/caddy-breaker/internal/api"
)

const (
	stateOpen   = "open"
	stateClosed = "closed"
)

var errNotClosed = errors.New("a circuit is not closed")

func listCommand() *cobra.Command {
	var state string
	var limit uint
	var check bool
	cmd := subcommand(&cobra.Command{
		Use:   "list",
		Short: "Lists circuits, the unhealthy first, with causes and countdowns",
		Long: `Lists circuits, the unhealthy first: since when each is open, why, and when it
next lets a probe through. Every route shows its own circuit, whose key is "".
Other keys show only while they are failing, ramping up or held. A hold that
decides none of the rows, as when its route has left the config, is listed below
them.`,
		Example: `  caddy circuit-breaker list
  caddy circuit-breaker list --state open --breaker example.com
  caddy circuit-breaker list --json --limit 0 | jq -r '.circuits[].key'
  caddy circuit-breaker list --check >/dev/null || echo 'look at Caddy'`,
	}, func(in *invocation) error {
		list, err := in.caddy.Circuits(in.Context(), in.selector, state, int(cmp.Or(min(limit, math.MaxInt32), math.MaxInt32)))
		if err != nil {
			return err
		}
		if in.json {
			err = printJSON(in, list)
		} else {
			in.printCircuits(list, state)
		}
		if list.NextOffset != 0 {
			in.note("These are the first %d of %d circuits. --limit 0 shows all.", len(list.Circuits), list.Total)
		}
		if err == nil && check && slices.ContainsFunc(list.Circuits, notClosed) {
			return errNotClosed
		}
		return err
	})
	cmd.Flags().StringVarP(&state, "state", "s", "", "Only this state: open, half_open or closed")
	cmd.Flags().UintVarP(&limit, "limit", "n", 100, "The most circuits to show; 0 for all")
	cmd.Flags().BoolVar(&check, "check", false, "Exit with 5 if a selected circuit is not closed")
	return selecting(cmd)
}

func notClosed(c api.Circuit) bool { return c.State != stateClosed }

func (in *invocation) printCircuits(list api.CircuitList, state string) {
	switch {
	case len(list.Circuits) > 0:
		rows := [][]string{{"STATE", "BREAKER", "ROUTE", "KEY", "FAILURES", "SINCE", "NEXT", "CAUSE"}}
		for _, c := range list.Circuits {
			rows = append(rows, []string{
				stateOf(c), name(c.Breaker), name(c.Route), name(c.Key), strconv.Itoa(c.Failures),
				sinceOf(c, list.Now), nextOf(c, list.Now), causeOf(c),
			})
		}
		in.table().print(rows...)
	case state != "" || !in.selector.IsEmpty():
		in.note("No circuit matches. A healthy key is not listed.")
	default:
		in.note("No circuits: no circuit_breaker in the running config covers a proxy.")
	}

	if i := slices.IndexFunc(list.Circuits, func(c api.Circuit) bool { return c.State == stateOpen && !c.Shadow }); i >= 0 {
		in.advise(list.Circuits[i])
	}
	if state == "" && list.NextOffset == 0 { // else the rows left out may have them
		in.printOtherHolds(list)
	}
	if list.Redis == "down" {
		in.note("Redis is down: until it is back, this list and any reset or hold are this instance's alone.")
	}
}

func (in *invocation) printOtherHolds(list api.CircuitList) {
	holds := list.OtherHolds()
	if len(holds) == 0 {
		return
	}
	rows := [][]string{{"HOLD", "BREAKER", "ROUTE", "KEY", "SINCE", "NEXT", "REASON"}}
	for _, hold := range holds {
		held := api.Circuit{Hold: &hold}
		rows = append(rows, slices.Concat([]string{hold.State}, names(hold.Selector),
			[]string{sinceOf(held, list.Now), nextOf(held, list.Now), cmp.Or(hold.Reason, "-")}))
	}
	in.say("")
	in.table().print(rows...)
	in.suggestReset("These holds are in force, though on no circuit above, as when a route has left the config. To lift the first:", holds[0].Selector)
}

// advise prints the command that ends an open circuit's refusals.
func (in *invocation) advise(c api.Circuit) {
	if c.Hold != nil {
		in.suggestReset("A circuit that is held open sends no probes. To lift the first hold:", c.Hold.Selector)
		return
	}
	in.suggestReset("An open circuit closes by itself when a probe succeeds. To let the first one's traffic through now:",
		api.Selector{Breaker: &c.Breaker, Route: &c.Route, Key: &c.Key})
}

func (in *invocation) suggestReset(why string, selected api.Selector) {
	words := []string{in.Parent().CommandPath(), "reset"}
	add := func(flag string, value *string) {
		if value != nil {
			words = append(words, "--"+flag, shellWord(*value))
		}
	}
	add("breaker", selected.Breaker)
	add("route", selected.Route)
	add("key", selected.Key)
	if in.given("address") != nil || in.given("config") != nil {
		add("address", &in.caddy.Address)
	}
	in.note("")
	in.note("%s", why)
	in.note("  %s", strings.Join(words, " "))
}

func stateOf(c api.Circuit) string {
	switch {
	case c.Shadow:
		return c.State + " (shadow)"
	case c.Hold != nil:
		return c.State + " (held)"
	case !c.RampEndsAt.IsZero():
		return c.State + " (ramp)"
	default:
		return c.State
	}
}

func sinceOf(c api.Circuit, now time.Time) string {
	since := c.OpenedAt
	if c.Hold != nil {
		since = c.Hold.Since
	}
	if since.IsZero() {
		return "-"
	}
	return fmt.Sprintf("%s (%s)", clock(since, now), brief(now.Sub(since)))
}

func nextOf(c api.Circuit, now time.Time) string {
	switch {
	case c.Hold != nil && c.Hold.Until.IsZero():
		return "until reset"
	case c.Hold != nil:
		return "ends in " + countdown(now, c.Hold.Until)
	case !c.RampEndsAt.IsZero():
		return "ends in " + countdown(now, c.RampEndsAt)
	case c.State == stateClosed:
		return "-"
	case c.NextProbeAt.After(now):
		return "probe in " + countdown(now, c.NextProbeAt)
	default:
		return "probe due"
	}
}

func causeOf(c api.Circuit) string {
	if c.Cause == "" && c.Failures > 0 && c.LastFailure != "" {
		return "last failure: " + c.LastFailure
	}
	return cmp.Or(c.Cause, "-")
}
