package caddybreaker

import (
	"context"
	"encoding/json"
	"math"
	"net/http"
	"strconv"
	"time"

	"github.com/caddybreaker/caddy-breaker/internal/api"
	"github.com/caddybreaker/caddy-breaker/internal/history"
)

// followWriteTimeout ends a stream whose reader has stopped reading.
const followWriteTimeout = 10 * time.Second

func serveHistory(w http.ResponseWriter, r *http.Request) error {
	limit, after, follow := defaultPageSize, 0, false
	selected, err := readQuery(r, map[string]parameter{
		"limit": wholeNumber(&limit, 0, 2*history.Size),
		"after": wholeNumber(&after, 0, math.MaxInt),
		"follow": func(value string) (takes string) {
			var err error
			if follow, err = strconv.ParseBool(value); err != nil {
				takes = "true or false"
			}
			return takes
		},
	})
	if err != nil {
		return err
	}
	app, _, err := selectRoutes(selected)
	if err != nil {
		return err
	}
	if app == nil {
		return errNoBreakers
	}

	events, lastID, changed := app.process.history.After(uint64(after), selected)
	events = events[max(len(events)-limit, 0):]
	if !follow {
		return writeJSON(w, api.History{Events: append([]api.Event{}, events...)})
	}

	// A reload replaces the admin server, and waits for its requests to end.
	ctx, stop := context.WithCancel(r.Context())
	defer stop()
	if server, ok := ctx.Value(http.ServerContextKey).(*http.Server); ok {
		server.RegisterOnShutdown(stop)
	}
	w.Header().Set("Content-Type", "application/x-ndjson")
	for stream(w, events) == nil {
		select {
		case <-changed:
			events, lastID, changed = app.process.history.After(lastID, selected)
		case <-ctx.Done():
			return nil
		}
	}
	return nil // the reader has gone
}

func stream(w http.ResponseWriter, events []api.Event) error {
	client := http.NewResponseController(w)
	_ = client.SetWriteDeadline(time.Now().Add(followWriteTimeout))
	for _, event := range events {
		if err := json.NewEncoder(w).Encode(event); err != nil {
			return err
		}
	}
	defer func() { _ = client.SetWriteDeadline(time.Time{}) }()
	return client.Flush()
}
