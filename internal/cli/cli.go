// Package cli is the command `caddy circuit-breaker`, a client of the admin API.
package cli

import (
	"errors"
	"fmt"
	"time"
	"unicode/utf8"

	caddycmd "github.com/caddyserver/caddy/v2/cmd"
	"github.com/spf13/cobra"

	"github.com/caddybreaker/caddy-breaker/internal/api"
	"github.com/caddybreaker/caddy-breaker/internal/api/client"
)

const (
	exitFailed    = 1
	exitNotClosed = 5
)

var exitCodes = map[client.Kind]int{client.Rejected: exitFailed, client.Unreachable: 2, client.NoModule: 3, client.NotFound: 4}

const help = `Shows and changes the circuits of a running Caddy, through its admin endpoint.

An open circuit answers 503 without calling its upstream, and closes by itself
when a probe succeeds. Start with 'list', which shows what is open and why.

A circuit is named by --breaker, --route and --key. What is left out matches
everything, and --key "" is a route's own circuit.

Exit codes:
  0  done
  1  wrong usage, or Caddy refused the request
  2  Caddy can't be reached, or didn't answer in time
  3  the running Caddy lacks this module
  4  no such breaker, route or idempotency key
  5  list --check found a circuit that is not closed`

// Command returns the command, for Caddy's registry.
func Command() caddycmd.Command {
	return caddycmd.Command{
		Name: "circuit-breaker", Short: "Shows, resets and holds circuit breakers", Long: help,
		CobraFunc: func(cmd *cobra.Command) {
			cmd.Example = `  caddy circuit-breaker list
  caddy circuit-breaker history --follow
  caddy circuit-breaker reset --route '/api/*'
  caddy circuit-breaker dashboard`
			// Without both, a mistyped subcommand would exit with 0.
			cmd.Args, cmd.RunE = cobra.NoArgs, func(cmd *cobra.Command, _ []string) error { return cmd.Help() }

			flags := cmd.PersistentFlags()
			flags.String("address", "", "Address of the admin endpoint, if not the default: host:port or unix//path")
			flags.StringP("config", "c", "", "Config file to read the admin address from, if --address is not given")
			flags.StringP("adapter", "a", "", "Name of the config adapter to apply to --config")
			flags.Duration("timeout", 10*time.Second, "How long to wait for each answer from Caddy")
			cmd.AddCommand(listCommand(), historyCommand(), resetCommand(), openCommand(), closeCommand(), releaseCommand(), dashboardCommand())
		},
	}
}

// An invocation is one run of a subcommand.
type invocation struct {
	*cobra.Command
	caddy    *client.Client
	selector api.Selector
	json     bool
}

// subcommand gives cmd its action and the flags that all have.
func subcommand(cmd *cobra.Command, action func(*invocation) error) *cobra.Command {
	in := &invocation{Command: cmd}
	cmd.Flags().BoolVar(&in.json, "json", false, "Print JSON, for scripts")
	cmd.Args = func(_ *cobra.Command, args []string) error {
		if len(args) > 0 {
			return fmt.Errorf("unexpected argument %q: %s takes only flags, and a * needs quotes", args[0], cmd.Name())
		}
		return nil
	}
	cmd.RunE = func(*cobra.Command, []string) error {
		err := in.prepare()
		if err == nil {
			err = action(in)
		}
		return in.exit(err)
	}
	return cmd
}

// selecting adds the flags of a selector.
func selecting(cmd *cobra.Command) *cobra.Command {
	cmd.Flags().StringP("breaker", "b", "", "Only this breaker: the directive's name, by default its site's address")
	cmd.Flags().StringP("route", "r", "", "Only this route, as 'list' shows it")
	cmd.Flags().StringP("key", "k", "", `Only this key; "" is a route's own circuit`)
	return cmd
}

// given returns nil for a flag that was left out, which is not the same as an empty one.
func (in *invocation) given(name string) *string {
	if flag := in.Flags().Lookup(name); flag != nil && flag.Changed {
		return new(flag.Value.String())
	}
	return nil
}

func (in *invocation) prepare() error {
	in.selector = api.Selector{Breaker: in.given("breaker"), Route: in.given("route"), Key: in.given("key")}
	if key := in.selector.Key; key != nil && !utf8.ValidString(*key) { // JSON would turn it into another key
		return errors.New("--key is not UTF-8; give the key as 'list' shows it")
	}
	flags := caddycmd.Flags{FlagSet: in.Flags()}
	if flags.Duration("timeout") <= 0 {
		return errors.New("--timeout takes a positive duration, such as 30s")
	}
	address, err := caddycmd.DetermineAdminAPIAddress(flags.String("address"), nil, flags.String("config"), flags.String("adapter"))
	if err != nil {
		return fmt.Errorf("finding the admin address: %w", err)
	}
	in.caddy, err = client.New(address, flags.Duration("timeout"))
	return err
}

// exit prints err as plain text, where Caddy would log it as JSON to a pipe,
// and returns what makes Caddy exit with its code.
func (in *invocation) exit(err error) error {
	if err == nil {
		return nil
	}
	in.SilenceErrors = true
	code := exitNotClosed
	if !errors.Is(err, errNotClosed) {
		in.note("Error: %v", err)
		code = exitFailed
	}
	if failure, ok := errors.AsType[*client.Error](err); ok {
		code = exitCodes[failure.Kind]
	}
	if code == exitFailed {
		return err
	}
	return caddycmd.WrapCommandFuncForCobra(func(caddycmd.Flags) (int, error) { return code, nil })(in.Command, nil)
}
