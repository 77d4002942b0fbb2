package e2e

import (
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/caddybreaker/caddy-breaker/internal/testkit"
)

// The answer is larger than an HTTP/3 client takes unread, so Caddy gives up writing it.
func TestAnAnswerOfOursThatIsCutOffNeverPassesAsWhole(t *testing.T) {
	t.Parallel()
	l := startLane(t, laneSpec{
		wire: wireH3, breaker: "threshold 1000; max_body 4MiB; stale; idempotency {; by {host}; }",
		options: []testkit.Option{testkit.Global("servers {\ntimeouts {\nwrite 2s\n}\n}")},
	})
	body := strings.Repeat("x", 1<<20)
	post := func() *flight { return l.send(l.request(http.MethodPost, "/order", nil, "Idempotency-Key: one")) }
	testkit.Eventually(t, "a stored answer and a stale copy", func() bool {
		l.up.Handle(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Cache-Control", "public")
			io.WriteString(w, body)
		})
		_, _ = post().result()
		_, _ = l.begin("/page").result()
		l.up.SetStatus(http.StatusServiceUnavailable)
		replay, _ := post().result()
		copied, _ := l.begin("/page").result()
		return replay.Body == body && copied.Body == body
	})

	for name, f := range map[string]*flight{"replay": post(), "stale copy": l.begin("/page"), "range of a copy": l.begin("/page", "Range: bytes=1-")} {
		f.awaitEnd()
		if resp, err := f.result(); err == nil {
			t.Errorf("%s: got status %d and %d bytes as a whole answer, want it cut off", name, resp.Status, len(resp.Body))
		}
	}
}
