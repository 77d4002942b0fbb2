package testkit

import (
	"fmt"
	"net/http"
	"slices"

	"github.com/caddybreaker/caddy-breaker/internal/api"
)

// Admitted sends n GETs, one after another, and ends the test if one is refused.
func (c *Caddy) Admitted(n int, target string, headers ...string) {
	c.t.Helper()
	for i := range n {
		if c.Get(target, headers...).Refused() {
			c.t.Fatalf("GET %.200s %.200q: request %d of %d was refused", target, headers, i+1, n)
		}
	}
}

// WantRefused sends a GET that a circuit has to refuse.
func (c *Caddy) WantRefused(target string, headers ...string) Response {
	c.t.Helper()
	resp := c.Get(target, headers...)
	if !resp.Refused() {
		c.t.Fatalf("GET %.200s %.200q: got %s, want a refusal", target, headers, resp)
	}
	return resp
}

// WantBody sends a GET that has to be answered 200, with this body.
func (c *Caddy) WantBody(body, target string, headers ...string) {
	c.t.Helper()
	if resp := c.Get(target, headers...); resp.Status != http.StatusOK || resp.Body != body {
		c.t.Fatalf("GET %.200s %.200q: got %s, want 200 %q", target, headers, resp, body)
	}
}

// Trip checks that exactly n of these GETs pass before the next is refused.
func (c *Caddy) Trip(n int, target string, headers ...string) Response {
	c.t.Helper()
	c.Admitted(n, target, headers...)
	return c.WantRefused(target, headers...)
}

// CircuitID names a circuit as "breaker|route|key".
func CircuitID(c api.Circuit) string { return fmt.Sprintf("%s|%s|%s", c.Breaker, c.Route, c.Key) }

// WantCircuits checks that the query selects the circuits with these IDs, in
// any order, and no others. The IDs may hold variables.
func (c *Caddy) WantCircuits(query string, ids ...string) {
	c.t.Helper()
	var got, want []string
	for _, circuit := range c.Circuits(query) {
		got = append(got, CircuitID(circuit))
	}
	for _, id := range ids {
		want = append(want, c.Expand(id))
	}
	slices.Sort(got)
	slices.Sort(want)
	if !slices.Equal(got, want) {
		c.t.Fatalf("circuits?%s:\n got %q\nwant %q", query, got, want)
	}
}
