package attempt

import "net/http"

// Resend is the rule for when a request may be sent a second time, to the same
// upstream or to a standby.
type Resend struct {
	// Unprocessed holds the statuses by which the upstream says it did nothing.
	Unprocessed Statuses
	// Deduplicates says that the upstream runs an Idempotency-Key once.
	Deduplicates bool
	// MaxBody is the most of a body that is kept for it.
	MaxBody int64
}

// Add takes in what another directive says about the same upstream.
func (r *Resend) Add(other *Resend) {
	r.Unprocessed.Add(&other.Unprocessed)
	r.Deduplicates = r.Deduplicates || other.Deduplicates
}

// IsIdempotent reports whether a method may be repeated by its own nature.
func IsIdempotent(method string) bool {
	switch method {
	case http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodPut, http.MethodDelete:
		return true
	default:
		return false
	}
}

func (r *Resend) harmless(request *http.Request) bool {
	return IsIdempotent(request.Method) || r.Deduplicates && request.Header.Get("Idempotency-Key") != ""
}

// Prepare keeps as much of x's body as a second sending could need.
func (r *Resend) Prepare(x *Exchange) {
	harmless := r.harmless(x.R)
	x.SendOnce = x.SendOnce || !harmless
	if x.upload == nil {
		return
	}
	limit := r.MaxBody
	// Such a body is sent again only if it never left, and then only so much has been read.
	onlyIfUnsent := x.upload.length > limit || !harmless && r.Unprocessed == (Statuses{})
	if readAhead := x.proxy.original.RequestBuffers; onlyIfUnsent && readAhead >= 0 {
		limit = min(limit, readAhead)
	}
	x.keepBody(limit)
}

// Allows reports whether x may be sent again after o.
func (r *Resend) Allows(x *Exchange, o *Outcome) bool {
	return (!o.maybeProcessed(&r.Unprocessed) || r.harmless(x.R)) && x.canRewind()
}

// maybeProcessed reports whether an upstream may have acted on the attempt.
func (o *Outcome) maybeProcessed(unprocessed *Statuses) bool {
	return o.reached > 1 || o.reached == 1 && (o.Kind != Answered || !unprocessed.Has(o.Status))
}
