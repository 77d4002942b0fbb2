package client

import (
	"context"
	"encoding/json"
	"net/http"
	"strconv"
	"time"

	"github.com/caddybreaker/caddy-breaker/internal/api"
	"github.com/caddybreaker/caddy-breaker/internal/history"
)

// MaxEvents is the most events that Caddy keeps.
const MaxEvents = 2 * history.Size

const (
	// reloadPause lets a reload finish, so that it doesn't show as a lost connection.
	reloadPause = 250 * time.Millisecond
	retryPause  = 2 * time.Second
)

// History returns the latest events, oldest first.
func (c *Client) History(ctx context.Context, selected api.Selector, limit int) ([]api.Event, error) {
	return c.eventsAfter(ctx, selected, 0, limit)
}

func (c *Client) eventsAfter(ctx context.Context, selected api.Selector, id uint64, limit int) ([]api.Event, error) {
	answer, err := call[api.History](ctx, c, http.MethodGet, historyTarget(selected, id, limit), nil)
	return answer.Events, err
}

func historyTarget(selected api.Selector, after uint64, limit int) string {
	query := queryOf(selected)
	query.Set("after", strconv.FormatUint(after, 10))
	query.Set("limit", strconv.Itoa(limit))
	return "history?" + query.Encode()
}

// A Follower is given each event once, across Caddy's reloads and restarts.
type Follower struct {
	Selector api.Selector
	// Last is the latest event seen, or zero to start with the oldest that Caddy keeps.
	Last    api.Event
	OnEvent func(api.Event)
	// OnLink, if set, is told why Caddy was lost, and nil when it is back.
	OnLink func(error)

	lost bool
}

// Follow runs until ctx ends.
func (c *Client) Follow(ctx context.Context, f *Follower) {
	for {
		pause := reloadPause
		if err := c.stream(ctx, f); err != nil && ctx.Err() == nil {
			f.link(err)
			pause = retryPause
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		}
	}
}

func (f *Follower) link(err error) {
	if lost := err != nil; lost != f.lost && f.OnLink != nil {
		f.lost = lost
		f.OnLink(err)
	}
}

// stream returns nil when a stream that had started ends.
func (c *Client) stream(ctx context.Context, f *Follower) error {
	seen := f.Last
	after, err := c.resumeAfter(ctx, f.Selector, seen)
	if err != nil {
		return err
	}
	body, err := c.send(ctx, http.MethodGet, historyTarget(f.Selector, after, MaxEvents)+"&follow=true", nil)
	if err != nil {
		return err
	}
	defer body.Close()
	f.link(nil)
	for lines := json.NewDecoder(body); ; {
		var event api.Event
		if lines.Decode(&event) != nil {
			return nil
		}
		if event.ID > seen.ID || event.Time.After(seen.Time) {
			f.Last = event
			f.OnEvent(event)
		}
	}
}

// resumeAfter returns the ID of seen if Caddy still has that event. Otherwise
// Caddy may have restarted, and its IDs with it, so the answer is 0.
func (c *Client) resumeAfter(ctx context.Context, selected api.Selector, seen api.Event) (uint64, error) {
	if seen.ID == 0 {
		return 0, nil
	}
	kept, err := c.eventsAfter(ctx, selected, seen.ID-1, MaxEvents)
	if len(kept) > 0 && kept[0].ID == seen.ID && kept[0].Time.Equal(seen.Time) {
		return seen.ID, nil
	}
	return 0, err
}
