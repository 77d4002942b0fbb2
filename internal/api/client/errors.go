package client

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
)

const maxErrorBody = 64 << 10

// A Kind says whose problem an Error is.
type Kind int

// The kinds of Error.
const (
	Rejected    Kind = iota // Caddy would not do it
	Unreachable             // no answer came
	NoModule                // what answered is not a Caddy with this module
	NotFound                // the running config has no such thing
)

// An Error says what went wrong and what to try. It may quote the server, so
// it is not safe to print as it is.
type Error struct {
	Kind    Kind
	Message string
}

func (e *Error) Error() string { return e.Message }

func (c *Client) unreachable(method string, err error) error {
	if wrapped, ok := errors.AsType[*url.Error](err); ok {
		err = wrapped.Err
	}
	if dial, ok := errors.AsType[*net.OpError](err); ok && dial.Op == "dial" {
		advice := "Is Caddy running? If its admin endpoint is elsewhere, give --address or --config"
		if errors.Is(err, os.ErrPermission) {
			advice = "Run this as a user who may write to the socket"
		}
		return &Error{Unreachable, fmt.Sprintf("can't reach Caddy at %s (%v). %s", c.Address, dial.Err, advice)}
	}
	message := fmt.Sprintf("no answer from Caddy at %s (%v)", c.Address, err)
	if os.IsTimeout(err) {
		message = fmt.Sprintf("no answer from Caddy at %s within %s (see --timeout)", c.Address, c.timeout)
	}
	if method == http.MethodPost {
		message += ". The action may have taken effect all the same"
	}
	return &Error{Unreachable, message}
}

func (c *Client) stranger(answer string) error {
	return &Error{NoModule, fmt.Sprintf("%s answered with %s. Is that Caddy's admin endpoint?", c.Address, answer)}
}

// objection tells the module's errors, which are JSON, from the plain 404 of a
// Caddy without it.
func (c *Client) objection(response *http.Response) error {
	var said struct {
		Error string `json:"error"`
	}
	_ = json.NewDecoder(io.LimitReader(response.Body, maxErrorBody)).Decode(&said) // anything else leaves it empty
	switch notFound := response.StatusCode == http.StatusNotFound; {
	case said.Error == "" && notFound:
		return &Error{NoModule, fmt.Sprintf("the Caddy at %s lacks the circuit_breaker module, or that is not its admin endpoint. "+
			"A new binary takes a restart, not a reload", c.Address)}
	case said.Error == "":
		return c.stranger("status " + response.Status)
	case notFound:
		return &Error{NotFound, said.Error}
	case response.StatusCode == http.StatusForbidden:
		return &Error{Rejected, said.Error + ". Give an --address that the admin endpoint's origins allow"}
	default:
		return &Error{Rejected, said.Error}
	}
}
