// Package client calls the admin API of a running Caddy.
//
// Caddy's own AdminAPIRequest has no timeout and no context, and flattens its
// errors to text, so this package dials and sets Origin the way that does.
package client

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddybreaker/caddy-breaker/internal/api"
)

// MaxPage is the most circuits that one request returns.
const MaxPage = 1000

// A Client is safe for concurrent use. Its calls fail with an *Error.
type Client struct {
	// Address is the admin endpoint, as Caddy writes it.
	Address string

	origin  string
	tcp     bool
	timeout time.Duration
	http    *http.Client
}

// New takes an address such as "localhost:2019" or "unix//run/caddy.sock". The
// timeout bounds each request, and the start of a stream.
func New(address string, timeout time.Duration) (*Client, error) {
	parsed, err := caddy.ParseNetworkAddress(caddy.NewReplacer().ReplaceKnown(address, ""))
	c := &Client{Address: address, origin: "http://127.0.0.1", tcp: !parsed.IsUnixNetwork(), timeout: timeout}
	if err != nil || c.tcp && (parsed.StartPort == 0 || parsed.PortRangeSize() > 1) || strings.Contains(address, "://") {
		return nil, fmt.Errorf("the admin address is %q; it takes host:port, or unix//path/to/socket", address)
	}
	target := parsed.JoinHostPort(0)
	if c.tcp {
		c.origin = "http://" + target
	} else {
		target, _, _ = strings.Cut(target, "|") // the socket's permissions
	}
	c.http = &http.Client{
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		Transport: &http.Transport{
			DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
				return (&net.Dialer{Timeout: timeout}).DialContext(ctx, parsed.Network, target)
			},
			ResponseHeaderTimeout: timeout,
			DisableKeepAlives:     true, // every reload replaces the admin server
		},
	}
	return c, nil
}

// Circuits returns the first limit circuits, over as many pages as that takes.
// An empty state selects every state.
func (c *Client) Circuits(ctx context.Context, selected api.Selector, state string, limit int) (api.CircuitList, error) {
	query := queryOf(selected)
	if state != "" {
		query.Set("state", state)
	}
	rows := []api.Circuit{}
	var holds []api.Hold
	for {
		query.Set("offset", strconv.Itoa(len(rows)))
		query.Set("limit", strconv.Itoa(min(limit-len(rows), MaxPage)))
		page, err := call[api.CircuitList](ctx, c, http.MethodGet, "circuits?"+query.Encode(), nil)
		if err == nil && page.Circuits == nil { // or another server's JSON would read as "all is well"
			err = c.stranger("JSON that lists no circuits")
		}
		rows, holds = append(rows, page.Circuits...), append(holds, page.Holds...)
		if err != nil || page.NextOffset == 0 || len(page.Circuits) == 0 || len(rows) >= limit {
			page.Circuits, page.Holds = rows, holds
			return page, err
		}
	}
}

// Post sends the request of an action, such as "reset", and returns its answer.
func Post[Answer, Request any](ctx context.Context, c *Client, action string, request Request) (answer Answer, err error) {
	body, err := json.Marshal(request)
	if err != nil {
		return answer, &Error{Rejected, err.Error()}
	}
	return call[Answer](ctx, c, http.MethodPost, action, body)
}

func call[Answer any](ctx context.Context, c *Client, method, target string, body []byte) (answer Answer, err error) {
	ctx, cancel := context.WithTimeout(ctx, c.timeout)
	defer cancel()
	stream, err := c.send(ctx, method, target, body)
	if err != nil {
		return answer, err
	}
	defer stream.Close()
	text, err := io.ReadAll(stream)
	if err != nil {
		return answer, c.unreachable(method, err)
	}
	if json.Unmarshal(text, &answer) != nil {
		return answer, c.stranger("something other than the JSON expected")
	}
	return answer, nil
}

// send returns the body of a 200.
func (c *Client) send(ctx context.Context, method, target string, body []byte) (io.ReadCloser, error) {
	request, err := http.NewRequestWithContext(ctx, method, c.origin+api.Prefix+target, bytes.NewReader(body))
	if err != nil {
		return nil, &Error{Rejected, err.Error()}
	}
	if c.tcp {
		request.Header.Set("Origin", c.origin)
	}
	if body != nil {
		request.Header.Set("Content-Type", "application/json")
	}
	response, err := c.http.Do(request)
	if err != nil {
		return nil, c.unreachable(method, err)
	}
	if response.StatusCode != http.StatusOK {
		defer response.Body.Close()
		return nil, c.objection(response)
	}
	return response.Body, nil
}

func queryOf(s api.Selector) url.Values {
	query := make(url.Values)
	for name, value := range map[string]*string{"breaker": s.Breaker, "route": s.Route, "key": s.Key} {
		if value != nil {
			query.Set(name, *value)
		}
	}
	return query
}
