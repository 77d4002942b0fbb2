package attempt

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

// slowBody is a transport, and its answer, whose Read waits for the upstream.
type slowBody struct {
	next                       chan string
	reading, closed, interrupt atomic.Bool
}

func (b *slowBody) Read(p []byte) (int, error) {
	b.reading.Store(true)
	defer b.reading.Store(false)
	if part, ok := <-b.next; ok {
		return copy(p, part), nil
	}
	return 0, net.ErrClosed
}

func (b *slowBody) Close() error {
	b.interrupt.Store(b.reading.Load())
	b.closed.Store(true)
	close(b.next)
	return nil
}

func (b *slowBody) RoundTrip(*http.Request) (*http.Response, error) {
	return &http.Response{Body: b}, nil
}

// cancelMidBody returns an answer that has been cancelled during its second Read.
func cancelMidBody(t *testing.T) *slowBody {
	t.Helper()
	body := &slowBody{next: make(chan string)}
	ctx, cancel := context.WithCancel(t.Context())
	response, err := cancellable{body}.RoundTrip(new(http.Request).WithContext(ctx))
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	go func() {
		body.next <- "first"
		time.Sleep(time.Millisecond)
		cancel()
	}()
	if got, err := io.ReadAll(response.Body); string(got) != "first" || !errors.Is(err, context.Canceled) {
		t.Errorf("read %q and %v, want the first part and a cancellation", got, err)
	}
	return body
}

func TestACancelledAnswerThatGoesOnIsClosedBetweenReads(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		body := cancelMidBody(t)
		body.next <- "second"
		if synctest.Wait(); !body.closed.Load() || body.interrupt.Load() {
			t.Errorf("closed: %t, during a Read: %t", body.closed.Load(), body.interrupt.Load())
		}
	})
}

func TestACancelledAnswerThatIsSilentIsClosedToo(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		body := cancelMidBody(t)
		time.Sleep(2 * silentAfter)
		if !body.closed.Load() {
			t.Error("the connection stays open")
		}
	})
}
