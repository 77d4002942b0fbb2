package attempt

import (
	"errors"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddybreaker/caddy-breaker/internal/refusal"
)

// noteAnswer records the facts of an answer's headers.
func (a *attempt) noteAnswer(response *http.Response) {
	a.response, a.answeredAt = response, Now()
	o := &a.outcome
	o.Status, o.Header = response.StatusCode, response.Header
	if a.x.proxy.editsHeaders {
		o.Header = o.Header.Clone()
	}
	o.Waited = a.x.upload.upstreamWait(a.began, a.answeredAt)
	o.grpc = grpcStatus(response.Header)
	switch {
	case o.grpc == 0 && a.x.upload == nil: // the client has had no part in it
	case refusal.IsGRPC(o.Header):
		o.provoked = o.grpc.failed() && (a.x.upload.stalled(a.answeredAt) || a.grpcDeadlinePassed())
	default:
		o.provoked = a.x.upload.failed() || a.x.upload.slow(a.answeredAt)
	}
}

func (a *attempt) grpcDeadlinePassed() bool { return grpcDeadlinePassed(a.x.R, Now()-a.began) }

// conclude works out what happened. Clients can make the proxy report a 5xx at
// will, so its word is the last thing consulted.
func (a *attempt) conclude() {
	o := &a.outcome
	if a.response != nil {
		if a.x.held != a {
			a.concludeAnswer()
		}
		if o.grpc == grpcDeadlineExceeded && a.grpcDeadlinePassed() {
			o.Kind = Left
		}
		return
	}

	if a.tries == 0 { // it may have ended while looking up upstreams
		a.stop()
	}
	now, upload := Now(), a.x.upload
	o.Waited = upload.upstreamWait(a.began, now)
	o.balancing = now-a.began < time.Duration(a.x.proxy.original.LoadBalancing.TryDuration)
	switch {
	case a.stoppedBy == byTimeout:
		o.Kind, o.Err = TimedOut, gatewayTimeout(errTimeout)
	case a.stoppedBy == byDeadline:
		o.Kind, o.Err = TimedOut, gatewayTimeout(errTotalTimeout)
		if upload.slow(now) {
			o.Kind = Expired
		}
	case upload.failed():
		o.Kind = BadRequest
	case a.stoppedBy == byClient || a.grpcDeadlinePassed():
		o.Kind, o.provoked = Left, upload.underWay()
	case a.err == nil:
		o.Kind = BadRequest
		if statusOf(o.Err) == http.StatusServiceUnavailable {
			o.Kind, o.trouble = Unreachable, "no upstream available"
		}
	case o.reached == 0:
		o.Kind, o.trouble = Unreachable, describe(a.err)
	case IsUnsendable(a.err):
		o.Kind = BadRequest
	default:
		o.Kind, o.trouble = Broken, describe(a.err)
		o.provoked = upload.slow(now) || upload.declined(a.err) || hidesWriteError(a.err)
	}
}

func (a *attempt) concludeAnswer() {
	o := &a.outcome
	if o.grpc == 0 && len(a.response.Trailer) > 0 {
		o.grpc = grpcStatus(a.response.Trailer)
	}
	whole := a.body.err == nil && !o.aborted
	if whole && !o.grpc.failed() {
		return
	}

	now := Now()
	o.streamed = now - a.answeredAt
	switch {
	case whole:
	case a.body.err != nil && a.x.pastDeadline() && a.body.clientWait < o.streamed/2:
		o.ending, o.provoked = endedByDeadline, o.provoked || a.x.upload.slow(now)
	case a.body.err == nil || a.x.ctx.Err() != nil:
		o.ending = endedByClient
	default:
		o.ending, o.provoked = endedByUpstream, o.provoked || a.body.clientWait >= stallAfter
	}
	// A gRPC stream's upload rightly stays open for as long as the stream does.
	if refusal.IsGRPC(o.Header) {
		o.provoked = o.provoked || a.x.upload.failed() || a.grpcDeadlinePassed()
	} else {
		o.provoked = o.provoked || a.x.upload.failed() || a.x.upload.slow(now)
	}
}

// responseBody notes whether the upstream's side of the copy failed, and how
// long the client's side took.
type responseBody struct {
	io.ReadCloser
	err                error
	readAt, clientWait time.Duration
}

func (b *responseBody) Read(p []byte) (int, error) {
	if b.readAt != 0 {
		b.clientWait += Now() - b.readAt
	}
	n, err := b.ReadCloser.Read(p)
	if err == nil {
		b.readAt = Now()
	} else if err != io.EOF {
		b.err = err
	}
	return n, err
}

func statusOf(err error) int {
	handlerError, _ := errors.AsType[caddyhttp.HandlerError](err)
	return handlerError.StatusCode
}

func isDialError(err error) bool {
	_, is := errors.AsType[reverseproxy.DialError](err)
	return is
}

// unsendable holds the words, for there are no types, in which Go's transports
// decline a request that Go's servers accept, or an HTTP/2 peer calls it malformed.
var unsendable = []string{
	"net/http: invalid", "invalid Host header", "control character in Request.URL",
	"invalid Trailer key", "invalid HTTP header", "invalid HTTP trailer", "request header:",
	"invalid :protocol header", "invalid request :path", "request header list larger", "extended connect not supported",
	"ContentLength=", "request body larger than", "PROTOCOL_ERROR; received from peer",
}

// IsUnsendable reports whether a transport's error blames the request.
func IsUnsendable(err error) bool {
	if status := statusOf(err); status >= 400 && status < 500 { // FastCGI's way to say so
		return true
	}
	message := err.Error()
	return slices.ContainsFunc(unsendable, func(words string) bool { return strings.Contains(message, words) })
}

// hidesWriteError reports whether net/http closed the connection because it could
// not write the request, and now reports only the read that this ended. A write
// that ends so is the reverse: the upstream's answer was at fault.
func hidesWriteError(err error) bool {
	failed, ok := errors.AsType[*net.OpError](err)
	return ok && failed.Op == "read" && errors.Is(err, net.ErrClosed)
}

// describe names a transport's error in a few fixed words, free of addresses.
func describe(err error) string {
	message := err.Error() // DialError hides what it wraps
	netError, _ := errors.AsType[net.Error](err)
	switch {
	case strings.Contains(message, "refused"):
		return "connection refused"
	case strings.Contains(message, "lookup "):
		return "name lookup failed"
	case isDialError(err) && strings.Contains(message, "timeout"):
		return "connect timeout"
	case isDialError(err):
		return "could not connect"
	case strings.Contains(message, "tls: "):
		return "TLS handshake failed"
	case netError != nil && netError.Timeout():
		return "timeout"
	case errors.Is(err, syscall.ECONNRESET):
		return "connection reset"
	default:
		return "connection closed without an answer"
	}
}
