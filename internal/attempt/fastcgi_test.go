package attempt

import (
	"context"
	"errors"
	"io"
	"net/http"
	"testing"
	"testing/synctest"
)

// slowBody is an answer whose Read waits for the upstream, and which may not be closed meanwhile.
type slowBody struct {
	t               *testing.T
	next            chan string
	reading, closed bool
}

func (b *slowBody) Read(p []byte) (int, error) {
	b.reading = true
	defer func() { b.reading = false }()
	return copy(p, <-b.next), nil
}

func (b *slowBody) Close() error {
	if b.closed = true; b.reading {
		b.t.Error("closed during a Read")
	}
	return nil
}

func (b *slowBody) RoundTrip(*http.Request) (*http.Response, error) {
	return &http.Response{Body: b}, nil
}

func TestACancelledAnswerIsClosedOnlyBetweenReads(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		body := &slowBody{t: t, next: make(chan string)}
		ctx, cancel := context.WithCancel(t.Context())
		response, err := cancellable{body}.RoundTrip(new(http.Request).WithContext(ctx))
		if err != nil {
			t.Fatal(err)
		}
		go func() {
			body.next <- "first"
			synctest.Wait()
			cancel()
		}()
		if got, err := io.ReadAll(response.Body); string(got) != "first" || !errors.Is(err, context.Canceled) {
			t.Errorf("read %q and %v, want the first part and a cancellation", got, err)
		}
		_ = response.Body.Close()
		body.next <- "second"
		if synctest.Wait(); !body.closed {
			t.Error("the connection stays open although the upstream has written")
		}
	})
}
