// Package fallback is the outermost layer: it runs the operator's own routes for
// a request that was refused or has failed.
package fallback

import (
	"context"
	"errors"
	"maps"
	"net/http"
	"strconv"
	"sync/atomic"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddybreaker/caddy-breaker/internal/attempt"
	"github.com/caddybreaker/caddy-breaker/internal/refusal"
)

// Settings are one directive's fallback.
type Settings struct {
	Routes caddyhttp.RouteList
	Judge  *attempt.Judge
	// Resend says what may go to a standby; nil if the routes have none.
	Resend *attempt.Resend
	// Pinned reports whether a request must reach no other upstream; nil for none.
	Pinned func(*http.Request) bool
	// Enter tells the guards among the routes about a run, until leave is called.
	Enter func(*http.Request, *Run) (leave func())
}

// Layer puts the fallback around next, and counts its answers in answered.
func Layer(settings Settings, answered *atomic.Uint64, next attempt.Handler) attempt.Handler {
	end := caddyhttp.HandlerFunc(func(http.ResponseWriter, *http.Request) error { return errNoMatch })
	return &layer{settings, settings.Routes.Compile(end), answered, next}
}

var (
	errNoMatch     = errors.New("no fallback route answered")
	errUnavailable = errors.New("the service is temporarily unavailable")
)

type layer struct {
	Settings
	routes   caddyhttp.Handler
	answered *atomic.Uint64
	next     attempt.Handler
}

func (l *layer) MayReplace(o *attempt.Outcome) bool { return l.Judge.Rejects(o) }

func (l *layer) Serve(x *attempt.Exchange) *attempt.Outcome {
	if l.Resend != nil {
		l.Resend.Prepare(x)
	}
	x.Replacers = append(x.Replacers, l)
	failure := l.next.Serve(x)
	if !l.Judge.Unserved(failure) || x.R.Context().Err() != nil {
		return failure
	}
	return l.standIn(x, failure)
}

// standIn runs the routes, and returns failure if none of them answers.
func (l *layer) standIn(x *attempt.Exchange, failure *attempt.Outcome) *attempt.Outcome {
	header, url := x.W.Header().Clone(), *x.R.URL
	run := &Run{ResponseWriterWrapper: caddyhttp.ResponseWriterWrapper{ResponseWriter: x.W}, layer: l, x: x, failure: failure}
	err := run.serve()
	if run.matchedNothing(err) {
		clear(x.W.Header())
		maps.Copy(x.W.Header(), header)
		*x.R.URL = url // in place, where placeholders read it
		return failure
	}
	l.answered.Add(1)
	return attempt.Replace(func() error { return err })
}

// A Run is one request's way through the fallback routes, and its response writer.
type Run struct {
	caddyhttp.ResponseWriterWrapper
	layer   *layer
	x       *attempt.Exchange
	failure *attempt.Outcome

	siteCacheControl []string
	standby, wrote   bool
}

// partialHeaders would have file_server send part of a page, or none, under a 503.
var partialHeaders = []string{"Range", "If-Range", "If-Match", "If-None-Match", "If-Modified-Since", "If-Unmodified-Since"}

func (run *Run) serve() error {
	// As in handle_errors, respond and file_server take their status from the error.
	r := new(caddyhttp.HTTPErrorConfig).WithError(run.x.R, caddyhttp.HandlerError{StatusCode: http.StatusServiceUnavailable, Err: errUnavailable})
	r = r.WithContext(context.WithValue(r.Context(), caddy.CtxKey("route_group"), map[string]struct{}{}))
	r.Header = r.Header.Clone()
	for _, name := range partialHeaders {
		delete(r.Header, name)
	}
	// What the site says about caching its pages isn't meant for this one.
	run.siteCacheControl = run.Header()["Cache-Control"]
	delete(run.Header(), "Cache-Control")

	defer run.layer.Enter(r, run)()
	err := run.layer.routes.ServeHTTP(run, r)
	if handlerError, ok := errors.AsType[caddyhttp.HandlerError](err); ok && !run.standby && !run.wrote {
		handlerError.StatusCode = run.dress(handlerError.StatusCode)
		return handlerError
	}
	return err
}

// matchedNothing includes a file_server that has no such file: its 404, which
// alone has no error inside, would say that the page doesn't exist.
func (run *Run) matchedNothing(err error) bool {
	handlerError, _ := errors.AsType[caddyhttp.HandlerError](err)
	noFile := handlerError.StatusCode == http.StatusNotFound && handlerError.Err == nil
	return !run.wrote && !run.standby && (noFile || errors.Is(err, errNoMatch))
}

// Standby prepares r for a proxy among the routes, and reports whether it may go there.
func (run *Run) Standby(r *http.Request) bool {
	l, x := run.layer, run.x
	if l.Resend == nil || run.standby || l.Pinned != nil && l.Pinned(x.R) || !l.Resend.Allows(x, run.failure) || !x.Rewind() {
		return false
	}
	run.standby = true
	run.failure.Discard()
	*r = *r.WithContext(context.WithValue(r.Context(), caddyhttp.ErrorCtxKey, x.R.Context().Value(caddyhttp.ErrorCtxKey))) // no longer an error page
	r.Body = x.Body()
	for _, name := range partialHeaders {
		if values, ok := x.R.Header[name]; ok {
			r.Header[name] = values
		}
	}
	if _, set := run.Header()["Cache-Control"]; !set && run.siteCacheControl != nil {
		run.Header()["Cache-Control"] = run.siteCacheControl
	}
	return true
}

// WriteHeader dresses an answer that was made locally.
func (run *Run) WriteHeader(status int) {
	if status >= http.StatusOK && !run.wrote {
		if run.wrote = true; !run.standby {
			status = run.dress(status)
		}
	}
	run.ResponseWriter.WriteHeader(status)
}

func (run *Run) Write(p []byte) (int, error) {
	if !run.wrote {
		run.WriteHeader(http.StatusServiceUnavailable)
	}
	return run.ResponseWriter.Write(p)
}

// dress sets the headers of a local answer and returns its status.
func (run *Run) dress(status int) int {
	if method := run.x.R.Method; status < http.StatusMultipleChoices && method != http.MethodGet && method != http.MethodHead {
		status = http.StatusServiceUnavailable // no write has happened
	}
	header := run.Header()
	if _, set := header["Cache-Control"]; !set {
		header.Set("Cache-Control", "no-store")
	}
	if _, set := header["Retry-After"]; !set && status == http.StatusServiceUnavailable {
		wait := max(run.failure.Refusal.Wait, run.failure.RetryAfter())
		header.Set("Retry-After", strconv.Itoa(refusal.Refusal{Wait: wait}.RetryAfter()))
	}
	return status
}

// DefaultErrorsTo503 gives each error directive among routes that names no status a 503.
func DefaultErrorsTo503(routes caddyhttp.RouteList) {
	for _, route := range routes {
		for _, handler := range route.Handlers {
			switch handler := handler.(type) {
			case *caddyhttp.StaticError:
				if handler.StatusCode == "" {
					handler.StatusCode = "503"
				}
			case *caddyhttp.Subroute:
				DefaultErrorsTo503(handler.Routes)
			}
		}
	}
}
