package e2e

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddybreaker/caddy-breaker/internal/testkit"
)

func (l *lane) nextSerial() string { return strconv.FormatInt(l.serial.Add(1), 10) }

// request builds a request that awaitEnd can follow. Headers are written "Name: value".
func (l *lane) request(method, path string, body io.Reader, headers ...string) *http.Request {
	l.t.Helper()
	ctx, cancel := context.WithTimeout(l.t.Context(), testkit.Patience)
	l.t.Cleanup(cancel)
	req, err := http.NewRequestWithContext(ctx, method, l.base+path, body)
	l.check(err)
	req.Header = l.Request(method, "/", "", headers...).Header
	req.Header.Set("X-Serial", l.nextSerial())
	return req
}

func (l *lane) check(err error) {
	l.t.Helper()
	if err != nil {
		l.t.Fatal(err)
	}
}

// awaitEnd waits for a request's line in the access log, which follows its verdict.
func (l *lane) awaitEnd(serial string) {
	l.t.Helper()
	field := fmt.Sprintf(`"X-Serial":[%q]`, serial)
	testkit.Eventually(l.t, "Caddy to finish the request", func() bool {
		for line := range strings.Lines(l.Output()) {
			if strings.Contains(line, field) && strings.Contains(line, `"msg":"handled request"`) {
				return true
			}
		}
		return false
	})
}

// failOnce repeats a request that should fail until it counts against the circuit
// that guards path. On a busy machine a client can take 100 ms to send or read a
// body, and the failure is then rightly put down to the client.
func (l *lane) failOnce(path string, send func()) {
	l.t.Helper()
	before := l.circuitFor(path).Totals
	for range 5 {
		start := time.Now()
		send()
		if time.Since(start) < 100*time.Millisecond || l.circuitFor(path).Totals != before {
			return
		}
	}
}

// A flight is a request under way.
type flight struct {
	lane    *lane
	serial  string
	cancel  context.CancelFunc
	headers func() (*http.Response, error)
}

func (l *lane) send(req *http.Request) *flight {
	ctx, cancel := context.WithCancel(req.Context())
	f := &flight{lane: l, serial: req.Header.Get("X-Serial"), cancel: cancel}
	f.headers = sync.OnceValues(func() (*http.Response, error) { return l.client.Do(req.WithContext(ctx)) })
	go func() { _, _ = f.headers() }()
	return f
}

// stream waits for the headers and leaves the body to the caller.
func (f *flight) stream() *http.Response {
	f.lane.t.Helper()
	resp, err := f.headers()
	f.lane.check(err)
	return resp
}

// result reads as much of the answer as comes.
func (f *flight) result() (testkit.Response, error) {
	defer f.cancel()
	resp, err := f.headers()
	if err != nil {
		return testkit.Response{}, err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	return testkit.Response{Status: resp.StatusCode, Header: resp.Header, Body: string(body)}, err
}

// answer returns the whole answer, once its verdict is in.
func (f *flight) answer() testkit.Response {
	f.lane.t.Helper()
	resp, err := f.result()
	f.lane.check(err)
	f.awaitEnd()
	return resp
}

// wantBroken checks that the client can tell that its answer is not whole.
func (f *flight) wantBroken() {
	f.lane.t.Helper()
	if resp, err := f.result(); err == nil {
		f.lane.t.Fatalf("got %s as a whole answer, want it cut off", resp)
	}
	f.awaitEnd()
}

func (f *flight) awaitEnd() {
	f.lane.t.Helper()
	f.lane.awaitEnd(f.serial)
}

// leave abandons the request and waits until Caddy has too.
func (f *flight) leave() {
	f.lane.t.Helper()
	f.cancel()
	if resp, err := f.headers(); err == nil {
		_ = resp.Body.Close()
	}
	f.awaitEnd()
}

func (l *lane) begin(path string, headers ...string) *flight {
	l.t.Helper()
	return l.send(l.request(http.MethodGet, path, nil, headers...))
}

// arrive sends a request and waits until the upstream has it.
func (l *lane) arrive(req *http.Request) *flight {
	l.t.Helper()
	hits := l.up.Hits()
	f := l.send(req)
	l.awaitHits(hits + 1)
	return f
}

// hold sends a GET that waits in the upstream until it is released.
func (l *lane) hold(path string, headers ...string) (*flight, *testkit.Hold) {
	l.t.Helper()
	hold := l.up.HoldNext()
	f := l.begin(path, headers...)
	hold.Wait()
	return f, hold
}

// upload starts a request whose body, past a first piece, the test writes.
func (l *lane) upload(method, path string) (*flight, *io.PipeWriter) {
	l.t.Helper()
	rest, writer := io.Pipe()
	req := l.request(method, path, io.MultiReader(strings.NewReader(uploadStart), rest))
	req.ContentLength = int64(len(uploadStart) + len(uploadEnd))
	f := l.arrive(req)
	// The HTTP/1.1 client gives up only once its body does.
	cancel := f.cancel
	f.cancel = func() { cancel(); _ = writer.CloseWithError(context.Canceled) }
	context.AfterFunc(req.Context(), f.cancel)
	return f, writer
}

// uploadStart is long enough to push the request through every buffer on its way.
var uploadStart = strings.Repeat("u", 128<<10)

const uploadEnd = "the end"

func finishUpload(body *io.PipeWriter) {
	_, _ = io.WriteString(body, uploadEnd)
	_ = body.Close()
}

func (l *lane) get(path string, headers ...string) testkit.Response {
	l.t.Helper()
	return l.begin(path, headers...).answer()
}

func (l *lane) call(method, path, body string, headers ...string) testkit.Response {
	l.t.Helper()
	return l.send(l.request(method, path, strings.NewReader(body), headers...)).answer()
}

// wantStatus checks for an answer with that status that is no refusal of ours.
func (l *lane) wantStatus(resp testkit.Response, status int) {
	l.t.Helper()
	if resp.Status != status || resp.Refused() || bulkheadFull(resp) {
		l.t.Fatalf("got %s (Proxy-Status %q), want %d and no refusal", resp, resp.Header.Get("Proxy-Status"), status)
	}
}

func (l *lane) wantRefused(resp testkit.Response) {
	l.t.Helper()
	if !resp.Refused() {
		l.t.Fatalf("got %s (Proxy-Status %q), want the circuit's refusal", resp, resp.Header.Get("Proxy-Status"))
	}
}

func bulkheadFull(resp testkit.Response) bool {
	return resp.Status == http.StatusServiceUnavailable &&
		strings.Contains(resp.Header.Get("Proxy-Status"), "error=connection_limit_reached")
}

// wantNext reads the next bytes of a stream.
func (l *lane) wantNext(stream io.Reader, want string) {
	l.t.Helper()
	got := make([]byte, len(want))
	if _, err := io.ReadFull(stream, got); err != nil || string(got) != want {
		l.t.Fatalf("read %q (%v), want %q", got, err, want)
	}
}

// A loadTally counts the answers to a load.
type loadTally struct{ ok, refused, full int }

// load sends total GETs from that many clients, each waiting for its answer.
func (l *lane) load(path string, clients, total int) loadTally {
	l.t.Helper()
	var (
		sent  atomic.Int64
		mu    sync.Mutex
		tally loadTally
		group sync.WaitGroup
	)
	for range clients {
		group.Go(func() {
			for sent.Add(1) <= int64(total) {
				req := l.request(http.MethodGet, path, nil)
				req.Header.Del("X-Serial")
				resp, err := l.send(req).result()
				if err != nil {
					l.t.Error(err)
					return
				}
				mu.Lock()
				switch {
				case resp.Status == http.StatusOK:
					tally.ok++
				case resp.Refused():
					tally.refused++
				case bulkheadFull(resp):
					tally.full++
				}
				mu.Unlock()
			}
		})
	}
	group.Wait()
	return tally
}

// raw sends the start of an HTTP/1.1 request as it is written, with an
// X-Serial header after the first line.
func (l *lane) raw(text string) (conn *net.TCPConn, serial string) {
	l.t.Helper()
	dialed, err := net.Dial("tcp", l.Addr())
	l.check(err)
	l.t.Cleanup(func() { _ = dialed.Close() })
	l.check(dialed.SetDeadline(time.Now().Add(4 * testkit.Patience)))
	serial = l.nextSerial()
	_, err = io.WriteString(dialed, strings.Replace(text, "\r\n", "\r\nHost: 127.0.0.1\r\nX-Serial: "+serial+"\r\n", 1))
	l.check(err)
	return dialed.(*net.TCPConn), serial
}

// wantAnswers reads answers with these statuses from an HTTP/1.1 connection.
func (l *lane) wantAnswers(conn net.Conn, statuses ...int) {
	l.t.Helper()
	reader := bufio.NewReader(conn)
	for _, status := range statuses {
		resp, err := http.ReadResponse(reader, nil)
		l.check(err)
		l.check(resp.Body.Close())
		l.wantStatus(testkit.Response{Status: resp.StatusCode, Header: resp.Header}, status)
	}
}
