//go:build ignore

// Command caddy is the program that xcaddy generates. The benchmarks build it in the
// root module, so that they measure the dependency versions that users get.
package main

import (
	caddycmd "github.com/caddyserver/caddy/v2/cmd"
	_ "github.com/caddyserver/caddy/v2/modules/standard"

	_ "github.com/caddybreaker/caddy-breaker"
)

func main() { caddycmd.Main() }
