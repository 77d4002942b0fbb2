package testkit

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
)

// Response is an answer, read to its end.
type Response struct {
	Status int
	Header http.Header
	Body   string
}

// Refused reports whether the answer is a circuit's refusal, as opposed to an
// upstream's own 503.
func (r Response) Refused() bool {
	return r.Status == http.StatusServiceUnavailable &&
		strings.Contains(r.Header.Get("Proxy-Status"), "error=destination_unavailable")
}

func (r Response) String() string { return fmt.Sprintf("%d %.500q", r.Status, r.Body) }

func newClient() *http.Client {
	return &http.Client{
		Timeout:       Patience,
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		Transport: &http.Transport{
			DialContext:         dialLoopback,
			TLSClientConfig:     &tls.Config{InsecureSkipVerify: true},
			DisableCompression:  true,
			MaxIdleConnsPerHost: 256,
		},
	}
}

func dialLoopback(ctx context.Context, network, addr string) (net.Conn, error) {
	_, port, err := net.SplitHostPort(addr)
	if err != nil {
		return nil, err
	}
	return new(net.Dialer).DialContext(ctx, network, "127.0.0.1:"+port)
}

// Addr is the address of the site on $port.
func (c *Caddy) Addr() string { return c.Expand("127.0.0.1:$port") }

// Request builds a request. The target is a path on $port, or a URL that may
// hold variables. Headers are written "Name: value".
func (c *Caddy) Request(method, target, body string, headers ...string) *http.Request {
	c.t.Helper()
	if strings.HasPrefix(target, "/") {
		target = "http://" + c.Addr() + target
	}
	req, err := http.NewRequestWithContext(c.t.Context(), method, c.Expand(target), strings.NewReader(body))
	must(c.t, err)
	addHeaders(req.Header, headers)
	if host := req.Header.Get("Host"); host != "" {
		req.Host = host
	}
	return req
}

func addHeaders(header http.Header, lines []string) {
	for _, line := range lines {
		name, value, _ := strings.Cut(line, ":")
		header.Add(name, strings.TrimSpace(value))
	}
}

// Try sends a request. Unlike Do, it may be called from any goroutine.
func (c *Caddy) Try(req *http.Request) (Response, error) {
	resp, err := c.Client.Do(req)
	if err != nil {
		return Response{}, err
	}
	defer func() { _ = resp.Body.Close() }()
	body, err := io.ReadAll(resp.Body)
	return Response{Status: resp.StatusCode, Header: resp.Header, Body: string(body)}, err
}

// Do sends a request, and ends the test unless a whole answer comes.
func (c *Caddy) Do(req *http.Request) Response {
	c.t.Helper()
	resp, err := c.Try(req)
	must(c.t, err)
	return resp
}

// Get sends a GET; see Request for the arguments.
func (c *Caddy) Get(target string, headers ...string) Response {
	c.t.Helper()
	return c.Do(c.Request(http.MethodGet, target, "", headers...))
}

// Go sends a GET in the background. Calling the result waits for the answer.
func (c *Caddy) Go(target string, headers ...string) func() Response {
	c.t.Helper()
	req := c.Request(http.MethodGet, target, "", headers...)
	var resp Response
	failed := make(chan error, 1)
	go func() {
		var err error
		resp, err = c.Try(req)
		failed <- err
	}()
	return func() Response {
		c.t.Helper()
		must(c.t, <-failed)
		return resp
	}
}
