package cli

import (
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/caddybreaker/caddy-breaker/internal/api"
	"github.com/caddybreaker/caddy-breaker/internal/api/client"
)

func historyCommand() *cobra.Command {
	var limit uint
	var follow bool
	cmd := subcommand(&cobra.Command{
		Use:   "history",
		Short: "Shows recent transitions and operator actions, with their causes",
		Long: `Shows recent transitions and operator actions, oldest first, in local time.
Caddy keeps them in memory, so they start afresh when it restarts.

--follow goes on until Ctrl-C, through Caddy's reloads and restarts. With --json
it prints one event per line.`,
		Example: `  caddy circuit-breaker history --route '/api/*'
  caddy circuit-breaker history --follow
  caddy circuit-breaker history --follow --limit 0 --json`,
	}, func(in *invocation) error {
		if limit == 0 && !follow { // for list, 0 means all
			return fmt.Errorf("--limit 0 is for --follow, to show only new events; --limit %d shows all that Caddy keeps", client.MaxEvents)
		}
		shown := int(min(limit, client.MaxEvents))
		// Even with none to show, the latest event is where following starts.
		events, err := in.caddy.History(in.Context(), in.selector, max(shown, 1))
		if err != nil {
			return err
		}
		var last api.Event
		if len(events) > 0 {
			last = events[len(events)-1]
		}
		events = events[max(len(events)-shown, 0):]

		switch {
		case follow:
			in.follow(events, last)
		case in.json:
			return printJSON(in, api.History{Events: events})
		case last.ID == 0 && in.selector.IsEmpty():
			in.note("No transitions or operator actions since Caddy started.")
		case last.ID == 0:
			in.note("No transitions or operator actions for %s since Caddy started.", in.selector)
		default:
			in.eventPrinter(events)
		}
		return nil
	})
	cmd.Flags().UintVarP(&limit, "limit", "n", 100, "How many past events to show")
	cmd.Flags().BoolVarP(&follow, "follow", "f", false, "Keep printing events as they happen")
	return selecting(cmd)
}

func (in *invocation) follow(past []api.Event, last api.Event) {
	ctx, stop := signal.NotifyContext(in.Context(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	in.caddy.Follow(ctx, &client.Follower{
		Selector: in.selector, Last: last, OnEvent: in.eventPrinter(past),
		OnLink: func(lost error) {
			if lost != nil {
				in.note("Lost the history, and trying again: %v", lost)
			} else {
				in.note("Following again.")
			}
		},
	})
}

// eventPrinter prints past events, and returns what prints later ones.
func (in *invocation) eventPrinter(past []api.Event) func(api.Event) {
	if in.json {
		printLine := func(event api.Event) { _ = printJSON(in, event) } // a closed pipe ends the process
		for _, event := range past {
			printLine(event)
		}
		return printLine
	}
	out := in.table()
	out.widths[0], out.widths[1] = len(time.DateTime), len(api.EventHalfOpened)
	rows := [][]string{{"TIME", "EVENT", "BREAKER", "ROUTE", "KEY", "CAUSE"}}
	for _, event := range past {
		rows = append(rows, eventRow(event))
	}
	out.print(rows...)
	return func(event api.Event) { out.print(eventRow(event)) }
}

func eventRow(event api.Event) []string {
	row := append([]string{event.Time.Local().Format(time.DateTime), event.Name}, names(event.Selector)...)
	if event.Shadow {
		return append(row, "(shadow) "+event.Cause)
	}
	return append(row, event.Cause)
}
