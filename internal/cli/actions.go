package cli

import (
	"errors"
	"fmt"

	"github.com/dustin/go-humanize/english"
	"github.com/spf13/cobra"

	"github.com/caddybreaker/caddy-breaker/internal/api"
	"github.com/caddybreaker/caddy-breaker/internal/api/client"
)

var errNoSelector = errors.New("say which circuits, with --breaker, --route or --key ('list' shows their names)")

// act posts an action and prints its answer, as JSON or in words.
func act[Answer, Request any](in *invocation, request Request, describe func(Answer)) error {
	answer, err := client.Post[Answer](in.Context(), in.caddy, in.Name(), request)
	if err != nil {
		return err
	}
	if in.json {
		return printJSON(in, answer)
	}
	describe(answer)
	return nil
}

func resetCommand() *cobra.Command {
	var all bool
	cmd := subcommand(&cobra.Command{
		Use:   "reset",
		Short: "Closes circuits as if they had never failed, and lifts their holds",
		Long: `Closes the selected circuits as if they had never failed, and lifts their holds.
Traffic flows at once. If the upstream is still failing, they open again.

--all resets every circuit, and leaves holds alone.`,
		Example: `  caddy circuit-breaker reset --breaker example.com --route '/api/*'
  caddy circuit-breaker reset --key tenant-42
  caddy circuit-breaker reset --all`,
	}, func(in *invocation) error {
		if all && !in.selector.IsEmpty() {
			return errors.New("--all goes without --breaker, --route and --key")
		}
		if !all && in.selector.IsEmpty() {
			return fmt.Errorf("%w, or give --all", errNoSelector)
		}
		return act(in, api.ResetRequest{Selector: in.selector, All: all}, func(done api.ResetAnswer) {
			switch {
			case all:
				in.say("Reset %s. Any holds stay: lift one by naming it.", done)
			case done != api.ResetAnswer{}:
				in.say("Reset %s: %s.", done, in.selector)
			default:
				in.say("Nothing to reset: no failures and no hold for %s.", in.selector)
			}
		})
	})
	cmd.Flags().BoolVar(&all, "all", false, "Reset every circuit, and leave holds alone")
	return selecting(cmd)
}

func openCommand() *cobra.Command {
	return holdCommand(&cobra.Command{
		Use:   "open",
		Short: "Holds circuits open: their requests are refused",
		Long:  "Holds the selected circuits open: their requests are refused, and no probe is sent.",
		Example: `  caddy circuit-breaker open --route '/api/*' --for 10m --reason 'database migration'
  caddy circuit-breaker open --breaker tenants --key tenant-42`,
	}, "its requests are refused")
}

func closeCommand() *cobra.Command {
	return holdCommand(&cobra.Command{
		Use:   "close",
		Short: "Holds circuits closed: their requests pass, whatever fails",
		Long: `Holds the selected circuits closed: their requests reach the upstream however
many fail. To close a circuit and keep its protection, use 'reset'.`,
		Example: `  caddy circuit-breaker close --route '/checkout/*' --for 1h --reason 'half the orders still go through'`,
	}, "its requests pass, whatever fails")
}

func holdCommand(cmd *cobra.Command, effect string) *cobra.Command {
	cmd.Long += `

A hold lasts for --for, or until a reset, and survives restarts. Without --key it
covers every key, future ones included.`
	cmd.Flags().String("for", "", "How long to hold, such as 10m or 2d; by default until a reset")
	reason := cmd.Flags().String("reason", "", "Why, for whoever looks next")
	return selecting(subcommand(cmd, func(in *invocation) error {
		if in.selector.IsEmpty() {
			return errNoSelector
		}
		return act(in, api.HoldRequest{Selector: in.selector, For: in.given("for"), Reason: *reason}, func(hold api.Hold) {
			end := "a reset"
			if !hold.Until.IsZero() {
				end = fmt.Sprintf("%s (%s)", clock(hold.Until, hold.Since), countdown(hold.Since, hold.Until))
			}
			in.say("Holding %s %s until %s: %s.", hold.Selector, hold.State, end, effect)
		})
	}))
}

func releaseCommand() *cobra.Command {
	var key string
	cmd := subcommand(&cobra.Command{
		Use:   "release",
		Short: "Frees an idempotency key whose outcome is unknown",
		Long: `Frees an idempotency key whose outcome is unknown, so that the next request with
it runs. Check first that the upstream did not carry the request out: if it did,
it will do so twice.`,
		Example: `  caddy circuit-breaker release --breaker payments --idempotency-key order-1234`,
	}, func(in *invocation) error {
		if key == "" {
			return errors.New("say which key to free, with --idempotency-key")
		}
		if in.selector.IsEmpty() {
			return errNoSelector
		}
		return act(in, api.ReleaseRequest{Selector: in.selector, IdempotencyKey: key}, func(done api.ReleaseAnswer) {
			in.say("Released %s of idempotency key %q. The next request with it will run.", english.Plural(done.Released, "record", ""), key)
		})
	})
	cmd.Flags().StringVar(&key, "idempotency-key", "", "The request's Idempotency-Key")
	return selecting(cmd)
}
