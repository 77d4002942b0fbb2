package idempotency

import (
	"errors"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"

	"github.com/caddybreaker/caddy-breaker/internal/attempt"
	"github.com/caddybreaker/caddy-breaker/internal/refusal"
)

var (
	missingKey = refusal.NewReason("idempotency_key_missing", http.StatusBadRequest, "http_request_error",
		"This request needs an Idempotency-Key header.")
	badKey = refusal.NewReason("idempotency_key_invalid", http.StatusBadRequest, "http_request_error",
		"Send one Idempotency-Key header of 1 to 255 printable ASCII characters, bare or in double quotes.")
	stillRunning = refusal.NewReason("idempotency_running", http.StatusConflict, "http_request_error",
		"A request with this Idempotency-Key is still running. Try again later.")
	keyReused = refusal.NewReason("idempotency_mismatch", http.StatusUnprocessableEntity, "http_request_error",
		"This Idempotency-Key has been used with another method, URL, body or credentials.")

	// These two are 5xx because a 4xx says that nothing happened, and invites a new key.
	outcomeUnknown = refusal.NewReason("idempotency_unknown", http.StatusBadGateway, "http_response_incomplete",
		"The outcome of the request with this Idempotency-Key is unknown. It may have taken effect, and will not be run again.")
	answerTooLarge = refusal.NewReason("idempotency_too_large", http.StatusBadGateway, "http_response_body_size",
		"The request with this Idempotency-Key has been run, but its answer was too large to keep. It will not be run again.")

	storeFull = refusal.NewReason("idempotency_full", http.StatusServiceUnavailable, "proxy_internal_response",
		"The idempotency store is full, so the request was not run. Try again later.")
	shareFull = refusal.NewReason("idempotency_share_full", http.StatusServiceUnavailable, "proxy_internal_response",
		"Your share of the idempotency store is full, so the request was not run. Try again later.")
	storeDown = refusal.NewReason("idempotency_unavailable", http.StatusServiceUnavailable, "proxy_internal_response",
		"The idempotency store is unavailable, so the request was not run. Try again later.")
	backlog = refusal.NewReason("idempotency_backlog", http.StatusServiceUnavailable, "connection_limit_reached",
		"Too many earlier requests are still running, so this one was not run. Try again later.")
)

// storeFailed refuses a request that the store could not look up or record.
func (l *layer) storeFailed(x *attempt.Exchange, err error) *attempt.Outcome {
	if x.Context().Err() != nil {
		return x.Interrupted()
	}
	l.counts.StoreRefusals.Add(1)
	if l.complaints.due() {
		l.log.Error("refusing requests with an idempotency key", zap.Error(err))
	}
	switch {
	case errors.Is(err, ErrFull):
		return attempt.Refuse(storeFull, 0)
	case errors.Is(err, ErrShareFull):
		return attempt.Refuse(shareFull, 0)
	default:
		return attempt.Refuse(storeDown, 0)
	}
}

// uploadFailed is the outcome of a request whose body could not be read.
func uploadFailed(x *attempt.Exchange, err error) *attempt.Outcome {
	if x.Context().Err() != nil {
		return x.Interrupted()
	}
	// An error that has a status, as request_body's does, keeps it.
	return &attempt.Outcome{Kind: attempt.BadRequest, Err: caddyhttp.Error(http.StatusBadRequest, err)}
}

// throttle keeps a store's outage from logging a line for each request.
type throttle struct{ next atomic.Int64 }

func (t *throttle) due() bool {
	next, now := t.next.Load(), attempt.Now()
	return int64(now) >= next && t.next.CompareAndSwap(next, int64(now+10*time.Second))
}
