package stale

import (
	"net/http"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddybreaker/caddy-breaker/internal/attempt"
)

// A dropper drops a URL's copies when an answer makes them wrong.
type dropper struct {
	*layer
	question     question
	store        *store
	writes, done bool
}

// pass is for a request that neither leaves a copy nor gets one.
func (d dropper) pass(x *attempt.Exchange) *attempt.Outcome {
	x.Watchers = append(x.Watchers, &d)
	o := d.next.Serve(x)
	d.heed(o)
	if d.writes && d.Judge.Unserved(o) {
		x.W = &standbyWriter{caddyhttp.ResponseWriterWrapper{ResponseWriter: x.W}, &d}
	}
	return o
}

// Committed drops the copies before the client can learn of the answer.
func (d *dropper) Committed(o *attempt.Outcome) { d.heed(o) }

func (d *dropper) heed(o *attempt.Outcome) {
	switch status := o.Status; {
	case status == http.StatusUnauthorized, status == http.StatusForbidden, status == http.StatusNotFound, status == http.StatusGone,
		d.writes && status >= http.StatusOK && status < http.StatusBadRequest:
		d.drop()
	}
}

func (d *dropper) drop() {
	if !d.done {
		d.done = true
		url := d.question.urlKey()
		d.unshare(url, d.store.drop(url))
	}
}

// standbyWriter sees a failed write succeed after all, at the fallback's standby.
// Other redirects than 303 are more likely the way to a maintenance page.
type standbyWriter struct {
	caddyhttp.ResponseWriterWrapper
	dropper *dropper
}

func (w *standbyWriter) WriteHeader(status int) {
	if status >= http.StatusOK && status < http.StatusMultipleChoices || status == http.StatusSeeOther {
		w.dropper.drop()
	}
	w.ResponseWriter.WriteHeader(status)
}
