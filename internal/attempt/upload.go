package attempt

import (
	"errors"
	"io"
	"net"
	"sync/atomic"
	"syscall"
	"time"
)

const (
	// stallAfter is how long a client may keep an upstream waiting, to read or to
	// write, before a failure is no longer the upstream's. Upstreams have timeouts too.
	stallAfter = 100 * time.Millisecond
	// bigUpload is the size from which an upstream that hangs up mid-upload is
	// taken to be declining the body, and from which we don't wait for one.
	bigUpload = 64 << 10
)

// upload follows the client's body, to tell the client's delays and faults from
// the upstream's. The transport reads it on a goroutine of its own. The methods
// that report on it accept nil, a request without a body.
type upload struct {
	source io.ReadCloser
	length int64 // negative if unknown

	received     atomic.Int64
	blockedSince atomic.Int64 // 0 outside Read
	movedAt      atomic.Int64 // when Read last returned
	blockedFor   atomic.Int64 // in all
	done         atomic.Bool
	closed       atomic.Bool
	broken       atomic.Bool
}

func (u *upload) Read(p []byte) (int, error) {
	began := Now()
	u.blockedSince.Store(int64(began))
	n, err := u.source.Read(p)
	now := Now()
	received := u.received.Add(int64(n))
	if err == io.EOF && received < u.length { // HTTP/3 doesn't notice
		err = io.ErrUnexpectedEOF
	}
	if err == io.EOF || received == u.length {
		u.done.Store(true)
	} else if err != nil && !u.closed.Load() {
		u.broken.Store(true)
	}
	u.movedAt.Store(int64(now))
	u.blockedFor.Add(int64(now - began))
	u.blockedSince.Store(0)
	return n, err
}

func (u *upload) Close() error {
	u.closed.Store(true)
	return u.source.Close()
}

func (u *upload) blocked() bool { return u != nil && u.blockedSince.Load() != 0 }

func (u *upload) failed() bool { return u != nil && u.broken.Load() }

func (u *upload) underWay() bool {
	return u != nil && !u.done.Load() && (u.blocked() || u.received.Load() > 0)
}

// slow reports whether the client has kept us waiting, now or earlier.
func (u *upload) slow(now time.Duration) bool {
	if u == nil {
		return false
	}
	var blocked time.Duration
	if since := time.Duration(u.blockedSince.Load()); since != 0 {
		blocked = now - since
	}
	return blocked+time.Duration(u.blockedFor.Load()) >= stallAfter
}

// stalled reports whether the client has failed to deliver its body.
func (u *upload) stalled(now time.Duration) bool {
	return u.failed() || u.underWay() && u.slow(now)
}

// declined reports whether err is an upstream hanging up on a big body that it
// had not read. The body may be all in the socket's buffers by then.
func (u *upload) declined(err error) bool {
	return u != nil && u.received.Load() >= bigUpload &&
		(u.underWay() || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE) || errors.Is(err, net.ErrClosed))
}

// upstreamWait returns for how long, at most since began, the next move has
// been the upstream's. Each part of the body that it takes starts the wait anew,
// so no upload is too large for a timeout.
func (u *upload) upstreamWait(began, now time.Duration) time.Duration {
	if u == nil {
		return now - began
	}
	if u.blocked() {
		return 0
	}
	return max(now-max(began, time.Duration(u.movedAt.Load())), 0)
}
