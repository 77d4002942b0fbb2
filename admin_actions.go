package caddybreaker

import (
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddybreaker/caddy-breaker/internal/api"
	"github.com/caddybreaker/caddy-breaker/internal/holds"
)

const (
	selectorUsage = `{"breaker":…,"route":…,"key":…} with at least one of the three`
	maxHoldText   = 1000
)

func serveReset(w http.ResponseWriter, r *http.Request) error {
	const usage = selectorUsage + `, or {"all":true}`
	var request api.ResetRequest
	if err := readJSON(w, r, &request, usage); err != nil {
		return err
	}
	if request.All != request.IsEmpty() {
		return apiError(http.StatusBadRequest, "give either a selector or all; the body is %s", usage)
	}
	app, selected, unknown := selectRoutes(request.Selector)
	if app == nil {
		if unknown != nil {
			return unknown
		}
		return writeJSON(w, api.ResetAnswer{})
	}

	var answer api.ResetAnswer
	// A hold outlives its route, and has to be liftable all the same.
	if !request.All && (unknown == nil || app.process.holds.Names(request.Selector)) {
		var err error
		if answer.Lifted, answer.Wider, err = app.process.holds.Lift(request.Selector); err != nil {
			return err
		}
	} else if unknown != nil {
		return unknown
	}
	app.shareReset(request.Selector)
	for _, route := range selected {
		answer.Reset += route.reset(request.Key)
	}
	app.recordReset(request.Selector, answer, "")
	return writeJSON(w, answer)
}

// recordReset takes where it happened, if that is another instance.
func (a *App) recordReset(selected api.Selector, done api.ResetAnswer, where string) {
	a.record(api.Event{Name: api.EventReset, Selector: selected, Cause: "an operator reset " + done.String() + where})
}

func serveHold(state string) func(http.ResponseWriter, *http.Request) error {
	const usage = selectorUsage + `, and optionally "for":"10m" and "reason":"…"`
	return func(w http.ResponseWriter, r *http.Request) error {
		var request api.HoldRequest
		if err := readJSON(w, r, &request, usage); err != nil {
			return err
		}
		if request.IsEmpty() {
			return apiError(http.StatusBadRequest, "the selector is empty; the body is %s", usage)
		}
		hold, err := holdFor(request, state)
		if err != nil {
			return apiError(http.StatusBadRequest, "%v", err)
		}
		app, _, err := selectRoutes(request.Selector)
		if err != nil {
			return err
		}
		if app == nil {
			return errNoBreakers
		}
		if err := app.process.holds.Hold(hold); errors.Is(err, holds.ErrTooMany) {
			return apiError(http.StatusConflict, "%v", err)
		} else if err != nil {
			return err
		}
		app.shareHolds()
		app.recordHold(&hold, "")
		return writeJSON(w, hold)
	}
}

func holdFor(request api.HoldRequest, state string) (api.Hold, error) {
	hold := api.Hold{Selector: request.Selector, State: state, Reason: request.Reason, Since: forPeople(time.Now())}
	if len(request.Reason) > maxHoldText || request.Key != nil && len(*request.Key) > maxHoldText {
		return hold, fmt.Errorf("the reason or the key is over %d bytes", maxHoldText)
	}
	if request.For != nil {
		length, err := caddy.ParseDuration(*request.For)
		if err != nil || length <= 0 {
			return hold, fmt.Errorf("for is %q, which is no positive duration; it takes one such as 90s, 10m or 2d", *request.For)
		}
		hold.Until = hold.Since.Add(length)
	}
	return hold, nil
}

// recordHold takes where it happened, if that is another instance.
func (a *App) recordHold(hold *api.Hold, where string) {
	event := api.Event{Name: api.EventHeldOpen, Selector: hold.Selector, Cause: describeHold(hold, where)}
	if hold.State == holds.Closed {
		event.Name = api.EventHeldClosed
	}
	a.record(event)
}

func describeHold(hold *api.Hold, where string) string {
	words := "held " + hold.State + " by an operator" + where
	if !hold.Until.IsZero() {
		words += " for " + hold.Until.Sub(hold.Since).String()
	}
	if hold.Reason != "" {
		words += ": " + hold.Reason
	}
	return words
}
