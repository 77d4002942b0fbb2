// Package testkit runs a real Caddy, as a child process, for end-to-end tests.
//
//	api := testkit.NewUpstream(t, "api")
//	c := testkit.Start(t, `:$port {
//		circuit_breaker
//		reverse_proxy $api
//	}`, api)
//	c.Get("/?status=503")
//
// The child is the test binary itself, so it has the modules that the test
// package imports, and -race covers it. Everything stays on loopback.
package testkit

import (
	"os"
	"testing"
	"time"

	caddycmd "github.com/caddyserver/caddy/v2/cmd"
)

// Patience bounds every wait. Only a failing test waits that long.
const Patience = 30 * time.Second

const childEnv = "TESTKIT_RUN_CADDY"

// Main is the TestMain of a package that calls Start.
func Main(m *testing.M) {
	if os.Getenv(childEnv) != "" {
		caddycmd.Main()
		return
	}
	m.Run()
}

// Eventually waits until done reports true, and ends the test if it never does.
// It asks less often as time passes, so that waiting doesn't starve what it waits for.
func Eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	for start := time.Now(); !done(); {
		waited := time.Since(start)
		if waited > Patience {
			t.Fatalf("gave up waiting for %s", what)
		}
		time.Sleep(min(10*time.Millisecond+waited/8, 100*time.Millisecond))
	}
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
