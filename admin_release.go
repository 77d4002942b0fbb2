package caddybreaker

import (
	"errors"
	"fmt"
	"net/http"

	"github.com/dustin/go-humanize/english"

	"github.com/caddybreaker/caddy-breaker/internal/api"
	"github.com/caddybreaker/caddy-breaker/internal/idempotency"
)

func serveRelease(w http.ResponseWriter, r *http.Request) error {
	const usage = selectorUsage + `, and "idempotency_key":"…"`
	var request api.ReleaseRequest
	if err := readJSON(w, r, &request, usage); err != nil {
		return err
	}
	if request.IsEmpty() || request.IdempotencyKey == "" {
		return apiError(http.StatusBadRequest, "the selector or the idempotency_key is missing; the body is %s", usage)
	}
	app, selected, err := selectRoutes(request.Selector)
	if err != nil {
		return err
	}

	// A breaker's routes share their records.
	type scope struct {
		store   idempotency.Store
		breaker string
	}
	seen := make(map[scope]bool)
	var total idempotency.Released
	for _, route := range selected {
		if s := (scope{route.records, route.breaker}); s.store != nil && !seen[s] {
			seen[s] = true
			found, err := idempotency.Release(r.Context(), s.store, s.breaker, request.IdempotencyKey)
			if errors.Is(err, idempotency.ErrBadKey) {
				return apiError(http.StatusBadRequest, "%v", err)
			} else if err != nil {
				return apiError(http.StatusServiceUnavailable, "%v", err)
			}
			total = idempotency.Released{Freed: total.Freed + found.Freed, Running: total.Running + found.Running, Answered: total.Answered + found.Answered}
		}
	}
	switch {
	case len(seen) == 0:
		return apiError(http.StatusNotFound, "no selected route has the idempotency option")
	case total == idempotency.Released{}:
		return apiError(http.StatusNotFound, "%s", total.WhyNone())
	case total.Freed == 0:
		return apiError(http.StatusConflict, "%s", total.WhyNone())
	}
	cause := fmt.Sprintf("an operator released %s of idempotency key %q", english.Plural(total.Freed, "record", ""), request.IdempotencyKey)
	app.record(api.Event{Name: api.EventReleased, Selector: request.Selector, Cause: cause})
	return writeJSON(w, api.ReleaseAnswer{Released: total.Freed})
}
