package attempt

import (
	"errors"
	"io"
	"net"
	"net/http"
	"syscall"
	"testing"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
)

func TestOnlyTheUpstreamsOwnBreaksAreFailures(t *testing.T) {
	proxy := &Proxy{original: &reverseproxy.Handler{LoadBalancing: new(reverseproxy.LoadBalancing)}}
	for err, want := range map[error]Verdict{
		io.EOF: Failure,
		&net.OpError{Op: "write", Err: net.ErrClosed}:      Failure, // closed over an answer that is no HTTP
		&net.OpError{Op: "read", Err: syscall.ECONNRESET}:  Failure,
		errors.New(`invalid Trailer key "Content-Length"`): None,
		&net.OpError{Op: "read", Err: net.ErrClosed}:       None, // net/http's other way to report that request
	} {
		a := &attempt{x: &Exchange{proxy: proxy, R: new(http.Request)}, err: err, tries: 1, outcome: Outcome{reached: 1}}
		a.conclude()
		if got, _ := new(Judge).Verdict(&a.outcome); got != want {
			t.Errorf("%v gives verdict %d, want %d", err, got, want)
		}
	}
}
