package testkit

import (
	"encoding/json"
	"fmt"
	"net/http"

	"github.com/caddybreaker/caddy-breaker/internal/api"
)

func (c *Caddy) adminRequest(method, path, body string) *http.Request {
	c.t.Helper()
	req := c.Request(method, "http://"+c.AdminAddr+path, body)
	req.Close = true // every reload replaces the admin server
	return req
}

// Admin calls the admin endpoint.
func (c *Caddy) Admin(method, path, body string) Response {
	c.t.Helper()
	return c.Do(c.adminRequest(method, path, c.Expand(body)))
}

func adminJSON[T any](c *Caddy, method, path, body string) T {
	c.t.Helper()
	resp := c.Admin(method, path, body)
	var answer T
	if err := json.Unmarshal([]byte(resp.Body), &answer); err != nil || resp.Status != http.StatusOK {
		c.t.Fatalf("%s %s %s: got %s (%v)", method, path, body, resp, err)
	}
	return answer
}

// Page lists circuits. The query is a URL's, such as "state=open&limit=5".
func (c *Caddy) Page(query string) api.CircuitList {
	c.t.Helper()
	return adminJSON[api.CircuitList](c, http.MethodGet, "/circuit_breaker/circuits?"+query, "")
}

// Circuits returns the rows of Page.
func (c *Caddy) Circuits(query string) []api.Circuit {
	c.t.Helper()
	return c.Page(query).Circuits
}

// Circuit returns the only circuit that the query selects. With one proxy,
// "key=" selects the route's own.
func (c *Caddy) Circuit(query string) api.Circuit {
	c.t.Helper()
	circuits := c.Circuits(query)
	if len(circuits) != 1 {
		c.t.Fatalf("%q selects %+v, want one circuit", query, circuits)
	}
	return circuits[0]
}

// WaitState waits until the query selects one circuit, in that state.
func (c *Caddy) WaitState(query, state string) api.Circuit {
	c.t.Helper()
	var circuits []api.Circuit
	Eventually(c.t, fmt.Sprintf("circuit %q to be %s", query, state), func() bool {
		circuits = c.Circuits(query)
		return len(circuits) == 1 && circuits[0].State == state
	})
	return circuits[0]
}

// Reset posts a JSON selector and returns how many circuits were forgotten.
func (c *Caddy) Reset(selector string) int {
	c.t.Helper()
	return adminJSON[api.ResetAnswer](c, http.MethodPost, "/circuit_breaker/reset", selector).Reset
}
