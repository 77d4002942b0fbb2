package idempotency

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptrace"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddybreaker/caddy-breaker/internal/attempt"
	"github.com/caddybreaker/caddy-breaker/internal/wait"
)

// A try is one round trip, on a goroutine and under a context of its own. It reads
// the answer into memory at the upstream's pace, whatever the client does.
type try struct {
	wanted context.Context // ends when the proxy is done with the answer
	cancel context.CancelFunc
	limit  int64

	dialled, connected atomic.Bool
	begun              chan struct{} // closed once the transport is done with the request's vars

	answered chan struct{} // closed once the next three are set
	err      error
	response *http.Response // the upstream's own
	passed   *http.Response // the proxy's copy

	ended   chan struct{} // closed once end is set
	end     ending
	readErr error

	grown wait.Bell // tells the reader of more in kept
	mu    sync.Mutex
	kept  []byte

	stored <-chan struct{} // nil unless this is the final try
}

// ending is why a try stopped reading its answer.
type ending uint8

const (
	endedBroken ending = iota
	endedWhole
	endedTooLarge // the reader gets the rest from the upstream itself
)

func newTry(r *http.Request, limit int64) (*try, *http.Request) {
	t := &try{
		wanted: r.Context(), limit: limit,
		answered: make(chan struct{}), ended: make(chan struct{}), grown: wait.NewBell(),
	}
	t.begun = make(chan struct{})
	begin := sync.OnceFunc(func() { close(t.begun) })
	var ctx context.Context
	ctx, t.cancel = context.WithCancel(context.WithoutCancel(r.Context()))
	return t, r.WithContext(httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{
		GetConn: func(string) {
			t.dialled.Store(true)
			begin()
		},
		GotConn:      func(httptrace.GotConnInfo) { t.connected.Store(true) },
		DNSStart:     func(httptrace.DNSStartInfo) { begin() },
		ConnectStart: func(string, string) { begin() },
	}))
}

// awaitBeginning keeps the request from going on, and writing its vars, while the
// transport may be reading them. Not every transport tells, hence the limit.
func (t *try) awaitBeginning() {
	select {
	case <-t.begun:
	case <-t.answered:
	case <-time.After(time.Second):
	}
}

// neverLeft reports whether a try that failed can't have reached the upstream: there
// was no connection, none that got through its TLS handshake, or no request to send.
func (t *try) neverLeft() bool {
	_, dialFailed := errors.AsType[reverseproxy.DialError](t.err)
	return dialFailed || !t.connected.Load() && (t.dialled.Load() || attempt.IsUnsendable(t.err))
}

func (t *try) run(r *http.Request, send func(*http.Request) (*http.Response, error)) {
	defer close(t.ended)
	t.response, t.err = sendSafely(r, send)
	if t.err != nil {
		close(t.answered)
		return
	}
	if header := t.response.Header; header != nil && header.Get("Date") == "" { // or a replay would be dated anew
		header.Set("Date", time.Now().UTC().Format(http.TimeFormat))
	}
	t.passed = new(*t.response)
	t.passed.Header, t.passed.Trailer = t.response.Header.Clone(), t.response.Trailer.Clone()
	upgraded := t.response.StatusCode == http.StatusSwitchingProtocols
	if !upgraded { // then the body is the connection
		t.passed.Body = &answerReader{try: t}
	}
	close(t.answered)

	if upgraded || t.response.ContentLength > t.limit {
		t.end = endedTooLarge
		return
	}
	if t.end, t.readErr = t.readAnswer(); t.end != endedTooLarge {
		_ = t.response.Body.Close()
	}
}

// sendSafely keeps a transport's panic from ending the process: the server recovers
// only on its own goroutines.
func sendSafely(r *http.Request, send func(*http.Request) (*http.Response, error)) (_ *http.Response, err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("the transport panicked: %v", cause)
		}
	}()
	return send(r)
}

func (t *try) readAnswer() (ending, error) {
	length := t.response.ContentLength
	var kept []byte
	for {
		if len(kept) == cap(kept) {
			more := max(int64(len(kept)), 1<<10)
			if left := length - int64(len(kept)); left >= 0 {
				more = left + 1
			}
			kept = slices.Grow(kept, int(min(more, t.limit+1-int64(len(kept)))))
		}
		n, err := t.response.Body.Read(kept[len(kept):cap(kept)])
		kept = kept[:len(kept)+n]
		t.mu.Lock()
		t.kept = kept
		t.mu.Unlock()
		switch {
		case err != nil && err != io.EOF:
			return endedBroken, err
		case int64(len(kept)) > t.limit:
			return endedTooLarge, nil
		case err != nil:
			return endedWhole, nil
		}
		t.grown.Ring()
	}
}

// endsSoon tells an ordinary answer from a stream, by waiting a little if it must.
func (t *try) endsSoon(ctx context.Context) bool {
	// FastCGI, which has no HTTP version, also gives 0 for no length.
	if t.passed.ContentLength == 0 && (t.passed.ProtoMajor > 0 || t.passed.Header.Get("Content-Length") != "") { // the headers are the end
		return true
	}
	return !isStream(t.passed.Header) && wait.Until(ctx, t.ended, headerGrace)
}

// close ends the try and frees its connection. What it has read stays readable.
func (t *try) close() {
	t.cancel()
	release := func() {
		<-t.ended
		if t.end == endedTooLarge {
			_ = t.response.Body.Close()
		}
	}
	if isClosed(t.ended) {
		release()
	} else {
		go release()
	}
}

// answerReader is the body that the proxy sees. It follows the try, and withholds
// the end until the result is stored.
type answerReader struct {
	*try
	offset int
}

func (r *answerReader) Read(p []byte) (int, error) {
	for !isClosed(r.ended) {
		r.mu.Lock()
		ready := r.kept
		r.mu.Unlock()
		// With a Content-Length, the last byte is the end.
		if length := r.response.ContentLength; length > 0 && int64(len(ready)) >= length {
			ready = ready[:length-1]
		}
		if r.offset < len(ready) {
			return r.take(p, ready), nil
		}
		select {
		case <-r.grown:
		case <-r.ended:
		case <-r.wanted.Done():
			return 0, context.Cause(r.wanted)
		}
	}
	if r.stored != nil && !isClosed(r.stored) {
		select {
		case <-r.stored:
		case <-r.wanted.Done():
			return 0, context.Cause(r.wanted)
		}
	}
	if r.offset < len(r.kept) {
		return r.take(p, r.kept), nil
	}
	n, err := r.readRest(p)
	if err == io.EOF { //nolint:errorlint // as io.Reader returns it
		r.passed.Trailer = r.response.Trailer.Clone()
	}
	return n, err
}

func (r *answerReader) take(p, from []byte) int {
	n := copy(p, from[r.offset:])
	r.offset += n
	return n
}

func (r *answerReader) readRest(p []byte) (int, error) {
	switch r.end {
	case endedWhole:
		return 0, io.EOF
	case endedBroken:
		return 0, r.readErr
	default:
		if r.stored == nil { // else settle has seen to it
			defer context.AfterFunc(r.wanted, r.cancel)()
		}
		return r.response.Body.Read(p)
	}
}

// Close leaves the try running: the call decides when it ends.
func (r *answerReader) Close() error { return nil }
