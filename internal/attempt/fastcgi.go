package attempt

import (
	"context"
	"io"
	"net/http"
	"net/http/httptrace"
	"sync"
	"sync/atomic"
	"time"
)

// cancellable makes a transport that heeds cancellation only while it dials, as
// FastCGI's does, heed it throughout. An abandoned call keeps its connection
// until the upstream answers or the transport's read_timeout passes.
type cancellable struct{ transport http.RoundTripper }

func (c cancellable) RoundTrip(r *http.Request) (*http.Response, error) {
	ctx := r.Context()
	dialled := make(chan struct{})
	signal := sync.OnceFunc(func() { close(dialled) })
	r = r.WithContext(httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{
		ConnectDone: func(string, string, error) { signal() },
	}))
	body := &revocableBody{ReadCloser: r.Body}
	if r.Body != nil {
		r.Body = body
	}

	var response *http.Response
	var err error
	var panicked any
	done := make(chan struct{})
	go func() {
		defer signal()
		defer close(done)
		defer func() { panicked = recover() }() // here it would end the process
		if response, err = c.transport.RoundTrip(r); err == nil {
			response.Body = abandonable(ctx, response.Body)
		}
	}()

	<-dialled // until then the transport reads the request's vars, which have no lock
	select {
	case <-done:
		if panicked != nil {
			panic(panicked)
		}
		return response, err
	case <-ctx.Done():
		body.revoked.Store(true)
		return nil, context.Cause(ctx)
	}
}

// revocableBody keeps an abandoned call from reading a buffer that the proxy has reused.
type revocableBody struct {
	io.ReadCloser
	revoked atomic.Bool
}

func (b *revocableBody) Read(p []byte) (int, error) {
	if b.revoked.Load() {
		return 0, errStopped
	}
	return b.ReadCloser.Read(p)
}

// silentAfter is how long an abandoned Read has to wait to be taken for one that
// will go on waiting.
const silentAfter = time.Second

// abandonable lets the end of ctx end a Read. Closing the body would too, but
// races with a Read that is taking in the upstream's stderr. So that is left to
// the reader, unless the upstream has fallen silent.
func abandonable(ctx context.Context, body io.ReadCloser) io.ReadCloser {
	reader, writer := io.Pipe()
	closeBody := sync.OnceFunc(func() { _ = body.Close() })
	stop := context.AfterFunc(ctx, func() {
		writer.CloseWithError(ctx.Err())
		time.AfterFunc(silentAfter, closeBody)
	})
	go func() {
		_, err := io.Copy(writer, body)
		stop()
		closeBody()
		writer.CloseWithError(err)
	}()
	return reader
}
