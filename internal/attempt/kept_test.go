package attempt

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"testing"
	"testing/synctest"
)

func exchangeWith(t *testing.T, body io.Reader, keep int64) *Exchange {
	t.Helper()
	r := httptest.NewRequestWithContext(t.Context(), http.MethodPut, "/", io.NopCloser(body))
	x := new(Proxy).NewExchange(nil, r, nil, 0)
	x.keepBody(keep)
	return x
}

func wantBody(t *testing.T, x *Exchange, want []byte) {
	t.Helper()
	if got, err := io.ReadAll(x.Body()); err != nil || !bytes.Equal(got, want) {
		t.Fatalf("read %d bytes, error %v; want the %d that were sent", len(got), err, len(want))
	}
}

func TestEveryAttemptReadsTheSameBytes(t *testing.T) {
	source := rand.NewChaCha8([32]byte{})
	random := rand.New(source)
	for range 300 {
		body := make([]byte, random.IntN(5*chunkSize))
		_, _ = source.Read(body)
		limit := random.IntN(6 * chunkSize)
		x := exchangeWith(t, bytes.NewReader(body), int64(limit))
		for attempts := random.IntN(4); ; attempts-- {
			part := make([]byte, random.IntN(len(body)+1))
			if _, err := io.ReadFull(x.Body(), part); err != nil || !bytes.HasPrefix(body, part) {
				t.Fatalf("an attempt read other bytes, or %v", err)
			}
			if attempts == 0 || len(part) > limit {
				if x.canRewind() != (len(part) <= limit) {
					t.Fatalf("after %d bytes of %d kept, canRewind is %v", len(part), limit, x.canRewind())
				}
				wantBody(t, x, body[len(part):])
				break
			}
			earlier := x.Body()
			if !x.Rewind() {
				t.Fatal("can't rewind within the limit")
			}
			if _, err := earlier.Read(make([]byte, 1)); !errors.Is(err, errSuperseded) {
				t.Fatalf("the earlier attempt read on: %v", err)
			}
		}
		x.Close()
	}
	if kept := keptBytes.Load(); kept != 0 {
		t.Errorf("%d bytes still count as kept", kept)
	}
}

func TestBytesThatAnEarlierAttemptWasWaitingForAreNotLost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		upload, client := io.Pipe()
		x := exchangeWith(t, upload, 1)
		defer x.Close()
		go func(earlier io.Reader) { _, _ = earlier.Read(make([]byte, 100)) }(x.Body())
		synctest.Wait()
		if !x.Rewind() {
			t.Fatal("can't rewind an unread body")
		}
		_, _ = io.WriteString(client, "more than the limit")
		_ = client.Close()
		wantBody(t, x, []byte("more than the limit"))
	})
}

func TestKeptBodiesAreBoundedInTotal(t *testing.T) {
	body := make([]byte, 1<<20)
	kept := 0
	for range 100 {
		x := exchangeWith(t, bytes.NewReader(body), 1<<20)
		defer x.Close()
		if wantBody(t, x, body); x.canRewind() {
			kept++
		}
	}
	if kept != maxKeptBytes>>20 {
		t.Errorf("kept %d bodies of 1 MiB, want %d", kept, maxKeptBytes>>20)
	}
}
