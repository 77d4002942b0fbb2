package attempt

import (
	"errors"
	"io"
	"sync"
	"sync/atomic"
	"time"
)

const (
	chunkSize = 8 << 10
	// maxKeptBytes bounds all kept bodies together, beyond the first chunk of each.
	// A body that finds it spent is sent once.
	maxKeptBytes = 64 << 20
	// closeGrace is how long a transport that closed the body may stay blocked
	// on the client before the body is given up to release it.
	closeGrace = time.Second
)

type chunk [chunkSize]byte

var (
	chunks    = sync.Pool{New: func() any { return new(chunk) }}
	keptBytes atomic.Int64

	errSuperseded = errors.New("the request body has gone to a later attempt")
)

// keepBody lets the body be sent again, as long as no more than limit bytes of
// it have been read. Call it before the first attempt.
func (x *Exchange) keepBody(limit int64) {
	if x.upload == nil {
		return
	}
	if x.kept == nil {
		x.kept = &keptBody{upload: x.upload}
		x.kept.reader = &keptReader{body: x.kept}
	}
	x.kept.limit = max(x.kept.limit, limit)
}

// Body returns the request's body for the current attempt.
func (x *Exchange) Body() io.ReadCloser {
	switch {
	case x.kept != nil:
		return x.kept.reader
	case x.upload != nil:
		return x.upload
	default:
		return x.R.Body
	}
}

// canRewind reports whether Rewind would succeed now.
func (x *Exchange) canRewind() bool {
	if x.kept == nil {
		return x.upload == nil
	}
	x.kept.mu.Lock()
	defer x.kept.mu.Unlock()
	return x.kept.whole()
}

// Rewind takes the body from the last attempt, so that Body starts from the
// first byte again. It reports whether all that was read is still there.
func (x *Exchange) Rewind() bool {
	if x.kept == nil {
		return x.upload == nil
	}
	b := x.kept
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.whole() {
		return false
	}
	b.reader = &keptReader{body: b}
	return true
}

// keptBody copies an upload while it streams. Transports read on their own
// goroutines, even after their attempt, so readers only ever get copies.
type keptBody struct {
	upload *upload
	turn   sync.Mutex // held for a whole Read, which may wait for the client

	mu     sync.Mutex
	reader *keptReader // the only one that may read
	chunks []*chunk
	size   int64
	limit  int64
	err    error // the upload's, io.EOF included
	lost   bool  // some of it was read and not kept
}

func (b *keptBody) whole() bool { return !b.lost && (b.err == nil || b.err == io.EOF) } //nolint:errorlint // as io.Reader returns it

// keep appends p. With must, it does so beyond the limits, which one last Read
// of a superseded reader can exceed.
func (b *keptBody) keep(p []byte, must bool) {
	if !must && len(p) > 0 && b.size+int64(len(p)) > b.limit {
		b.drop()
	}
	for len(p) > 0 && !b.lost {
		if b.size == int64(len(b.chunks))*chunkSize {
			b.chunks = append(b.chunks, chunks.Get().(*chunk))
			if len(b.chunks) > 1 && keptBytes.Add(chunkSize) > max(maxKeptBytes, b.limit) && !must {
				b.drop()
				return
			}
		}
		n := copy(b.chunks[len(b.chunks)-1][b.size%chunkSize:], p)
		b.size, p = b.size+int64(n), p[n:]
	}
}

func (b *keptBody) drop() {
	if len(b.chunks) > 1 {
		keptBytes.Add(-int64(len(b.chunks)-1) * chunkSize)
	}
	for _, c := range b.chunks {
		chunks.Put(c)
	}
	b.chunks, b.size, b.lost = nil, 0, true
}

// stopKeeping frees the copy, unless the current attempt is still reading it.
func (b *keptBody) stopKeeping() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.limit = 0
	if b.reader.offset >= b.size {
		b.drop()
	}
}

func (b *keptBody) close() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.reader = nil
	b.drop()
}

type keptReader struct {
	body   *keptBody
	offset int64
}

func (r *keptReader) Read(p []byte) (int, error) {
	b := r.body
	b.turn.Lock()
	defer b.turn.Unlock()
	b.mu.Lock()
	defer b.mu.Unlock()

	switch {
	case b.reader != r:
		return 0, errSuperseded
	case r.offset < b.size:
		start := r.offset % chunkSize
		n := copy(p, b.chunks[r.offset/chunkSize][start:min(chunkSize, start+b.size-r.offset)])
		r.offset += int64(n)
		return n, nil
	case b.err != nil:
		return 0, b.err
	}

	b.mu.Unlock()
	n, err := b.upload.Read(p)
	b.mu.Lock()
	b.keep(p[:n], b.reader != r)
	b.err = err
	r.offset += int64(n)
	return n, err
}

// Close leaves the client's body open while a later attempt may need it. But an
// HTTP/2 transport closes it to end a Read that waits for the client, and
// doesn't finish before that.
func (r *keptReader) Close() error {
	if r.giveUp(false) {
		return r.body.upload.Close()
	}
	if r.body.upload.blocked() {
		time.AfterFunc(closeGrace, func() {
			if r.body.upload.blocked() && r.giveUp(true) {
				_ = r.body.upload.Close()
			}
		})
	}
	return nil
}

// giveUp reports whether r is the last reader there will be; force makes it so.
func (r *keptReader) giveUp(force bool) bool {
	b := r.body
	b.mu.Lock()
	defer b.mu.Unlock()
	if force && b.reader == r {
		b.drop()
	}
	return b.reader == r && b.lost
}
