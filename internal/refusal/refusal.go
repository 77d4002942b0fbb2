// Package refusal writes the answer to a request that a layer turned away.
package refusal

import (
	"encoding/json"
	"errors"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/dunglas/httpsfv"
)

const defaultProxyName = "caddy"

// A Reason is one cause of refusal, with its answer made in advance. It names
// no key and no upstream.
type Reason struct {
	// Name stands for the reason in logs and metrics.
	Name string

	status      int
	proxyStatus string
	err         error
	body        []byte
}

// NewReason makes a Reason. proxyError is an error type of RFC 9209, and detail
// one ASCII sentence for the client.
func NewReason(name string, status int, proxyError, detail string) *Reason {
	body, err := json.Marshal(struct { // RFC 9457
		Type   string `json:"type"`
		Title  string `json:"title"`
		Status int    `json:"status"`
		Detail string `json:"detail"`
	}{"about:blank", http.StatusText(status), status, detail})
	if err != nil {
		panic(err)
	}
	body = append(body, '\n')
	return &Reason{name, status, defaultProxyName + "; error=" + proxyError, errors.New(detail), body}
}

// Temporary reports whether the same request may get through later.
func (r *Reason) Temporary() bool { return r.status == http.StatusServiceUnavailable }

// A Refusal is a reason and a time to come back.
type Refusal struct {
	*Reason
	Wait time.Duration
}

// RetryAfter returns the wait in whole seconds, at least 1.
func (r Refusal) RetryAfter() int {
	seconds := r.Wait / time.Second
	if r.Wait%time.Second > 0 {
		seconds++
	}
	return int(max(seconds, 1))
}

// A Writer writes the refusals of one proxy.
type Writer struct {
	proxyName   string
	errorRoutes []*caddyhttp.HTTPErrorConfig
}

// NewWriter returns a Writer that signs Proxy-Status with proxyName ("caddy" if
// empty) and leaves a refusal to errorRoutes when they have a route for it.
func NewWriter(proxyName string, errorRoutes []*caddyhttp.HTTPErrorConfig) *Writer {
	name, err := httpsfv.Marshal(httpsfv.NewItem(httpsfv.Token(proxyName)))
	if err != nil {
		name, err = httpsfv.Marshal(httpsfv.NewItem(proxyName))
	}
	if err != nil || proxyName == "" {
		name = defaultProxyName
	}
	return &Writer{name, errorRoutes}
}

func (rw *Writer) proxyStatus(reason *Reason) string {
	if rw.proxyName == defaultProxyName {
		return reason.proxyStatus
	}
	return rw.proxyName + strings.TrimPrefix(reason.proxyStatus, defaultProxyName)
}

// Write answers r with the refusal, or returns it as an error for handle_errors.
func (rw *Writer) Write(w http.ResponseWriter, r *http.Request, refusal Refusal) error {
	// One allocation for all values. They can't be shared between requests,
	// because the header directive edits them in place.
	values := [...]string{"no-store", rw.proxyStatus(refusal.Reason), "", "application/problem+json"}
	header := w.Header()
	header["Cache-Control"] = values[0:1:1]
	header["Proxy-Status"] = values[1:2:2]
	if refusal.Temporary() {
		values[2] = strconv.Itoa(refusal.RetryAfter())
		header["Retry-After"] = values[2:3:3]
		if IsGRPC(r.Header) {
			writeGRPC(w, r, refusal)
			return nil
		}
	}
	if len(rw.errorRoutes) > 0 {
		var err error = caddyhttp.Error(refusal.status, refusal.err)
		if rw.hasRouteFor(r, err) {
			return err
		}
	}
	header["Content-Type"] = values[3:4:4]
	w.WriteHeader(refusal.status) // the server adds the length, and faster
	_, _ = w.Write(refusal.body)  // a client that has left is no error of ours
	return nil
}

// IsGRPC reports whether a message's content type is gRPC's or gRPC-Web's.
func IsGRPC(header http.Header) bool {
	contentType := header["Content-Type"]
	return len(contentType) > 0 && strings.HasPrefix(contentType[0], "application/grpc")
}

// writeGRPC writes a trailers-only UNAVAILABLE.
func writeGRPC(w http.ResponseWriter, r *http.Request, refusal Refusal) {
	header := w.Header()
	header.Set("Content-Type", r.Header.Get("Content-Type"))
	header.Set("Grpc-Status", "14")
	header.Set("Grpc-Message", refusal.err.Error())
	header.Set("Grpc-Retry-Pushback-Ms", strconv.Itoa(refusal.RetryAfter()*1000))
	w.WriteHeader(http.StatusOK)
}
