package wire

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"
)

func TestClientReadsEveryFraming(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/chunked":
			w.WriteHeader(http.StatusAccepted)
			w.Write([]byte(strings.Repeat("x\r\n", bufferSize)))
		case "/close":
			w.Header().Set("Connection", "close")
			w.WriteHeader(http.StatusServiceUnavailable)
		default:
			w.Write([]byte("sized"))
		}
	}))
	defer server.Close()
	client := Client{Addr: server.Listener.Addr().String(), Timeout: time.Minute}
	defer client.Close()
	// A framing that is misread spoils the request after it.
	for range 2 {
		for path, want := range map[string]int{"/chunked": 202, "/close": 503, "/sized": 200} {
			if status, err := client.Do(Request("POST", path, 100)); status != want || err != nil {
				t.Errorf("%s: %d, %v; want %d", path, status, err, want)
			}
		}
	}
}

func TestOpenLoopDoesNotWaitForAnswers(t *testing.T) {
	var sent atomic.Int64
	allSent := make(chan struct{})
	OpenLoop(1000, 10*time.Millisecond, func(int) {
		if sent.Add(1) == 10 {
			close(allSent)
		}
		select {
		case <-allSent:
		case <-time.After(10 * time.Second):
			t.Error("a later call waited for this one")
		}
	})
}

func TestEachCallsOnceForEveryNumber(t *testing.T) {
	var calls [100]atomic.Int32
	if err := Each(7, len(calls), func(i int) error { calls[i].Add(1); return nil }); err != nil {
		t.Fatal(err)
	}
	for i := range calls {
		if n := calls[i].Load(); n != 1 {
			t.Errorf("%d calls for %d", n, i)
		}
	}
}
