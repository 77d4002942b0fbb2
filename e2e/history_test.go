package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"testing"

	"github.com/caddybreaker/caddy-breaker/internal/api"
	"github.com/caddybreaker/caddy-breaker/internal/testkit"
)

// unloadable is a config that fails only once its handlers have been provisioned.
func unloadable(config string) string {
	return config + "\nhttps://localhost:$portTLS {\ntls missing.crt missing.key\n}"
}

func failReload(t *testing.T, c *testkit.Caddy, config string) {
	t.Helper()
	if c.Reload(unloadable(config)) == nil {
		t.Fatal("the config loaded")
	}
}

func wantHistory(t *testing.T, c *testkit.Caddy, query string, want ...string) {
	t.Helper()
	var got []string
	for _, event := range operate[api.History](t, c, "history?"+query, "").Events {
		got = append(got, event.Name+": "+event.Cause)
	}
	if !slices.Equal(got, want) {
		t.Fatalf("history?%s:\n got %q\nwant %q", query, got, want)
	}
}

func TestHistoryTellsAnOutageAcrossReloads(t *testing.T) {
	t.Parallel()
	config := oneProxy(perTenant, "threshold 2", "cooldown 0s")
	c, _ := startAPI(t, config)
	wantHistory(t, c, "")
	c.Admitted(2, failing, tenantA)
	c.MustReload(config)
	c.Admitted(1, "/?status=502", tenantA)
	failReload(t, c, config)
	c.WantBody("api", "/", tenantA)
	placeHold(t, c, "open", `{"key":"b","for":"10m","reason":"abuse"}`)
	c.Reset(`{"key":"b"}`)

	story := []string{
		"circuit_opened: 2 failures in a row; last: status 503",
		"circuit_half_opened: cooldown over",
		"circuit_opened: probe failed; last: status 502",
		"circuit_half_opened: cooldown over",
		"circuit_closed: probe succeeded",
		"held_open: held open by an operator for 10m0s: abuse",
		"reset: an operator reset 0 circuits and lifted 1 hold",
	}
	wantHistory(t, c, "", story...)
	wantHistory(t, c, "key=b", story[5:]...)
	wantHistory(t, c, "limit=3", story[4:]...)
	wantHistory(t, c, "after=2", story[2:]...)
	c.Restart()
	wantHistory(t, c, "")
}

func TestHistoryAndTheListGiveCausesInPlainWords(t *testing.T) {
	t.Parallel()
	for cause, tc := range map[string]struct {
		option string
		fault  func(*testkit.Upstream)
	}{
		"5 failures in a row; last: connection refused": {"", (*testkit.Upstream).Stop},
		"1 failure; last: timeout":                      {"threshold 1\ntimeout 50ms", func(u *testkit.Upstream) { u.Handle(testkit.Hang) }},
		"1 failure; last: slow answer":                  {"threshold 1\nslow 10ms", func(*testkit.Upstream) {}},
		"1 failure; last: connection closed without an answer": {"threshold 1", func(u *testkit.Upstream) {
			u.Handle(func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) })
		}},
	} {
		t.Run(cause, func(t *testing.T) {
			t.Parallel()
			c, upstream := startAPI(t, oneProxy(tc.option))
			tc.fault(upstream)
			testkit.Eventually(t, "a refusal", func() bool { return c.Get("/?delay=50ms").Refused() })
			wantHistory(t, c, "", "circuit_opened: "+cause)
			if got := listedRow(t, c, "state=open").Cause; got != cause {
				t.Errorf("the list says %q", got)
			}
		})
	}
}

func followHistory(t *testing.T, c *testkit.Caddy, query string) *json.Decoder {
	t.Helper()
	req := c.Request(http.MethodGet, "http://"+c.AdminAddr+api.Prefix+"history?follow=true&"+query, "")
	req.Close = true
	resp, err := c.Client.Do(req)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { resp.Body.Close() })
	if got := resp.Header.Get("Content-Type"); got != "application/x-ndjson" {
		t.Fatalf("got %s of type %q", resp.Status, got)
	}
	return json.NewDecoder(resp.Body)
}

func wantStreamed(t *testing.T, stream *json.Decoder, name string) (event api.Event) {
	t.Helper()
	if err := stream.Decode(&event); err != nil || event.Name != name || event.Time.IsZero() {
		t.Fatalf("got %+v (%v), want %s", event, err, name)
	}
	return event
}

func TestHistoryIsFollowedWithoutAGapAcrossAReload(t *testing.T) {
	t.Parallel()
	config := oneProxy(perTenant, "threshold 1")
	c, _ := startAPI(t, config)
	c.Trip(1, failing, tenantA)
	stream := followHistory(t, c, "key=a")
	wantStreamed(t, stream, api.EventOpened)
	c.Trip(1, failing, tenantB)
	placeHold(t, c, "close", `{"key":"a"}`)
	last := wantStreamed(t, stream, api.EventHeldClosed)

	c.MustReload(config)
	if err := stream.Decode(new(api.Event)); !errors.Is(err, io.EOF) {
		t.Fatalf("after a reload the stream gave %v, want its end", err)
	}
	placeHold(t, c, "open", `{"key":"a"}`)
	stream = followHistory(t, c, fmt.Sprintf("key=a&after=%d", last.ID))
	wantStreamed(t, stream, api.EventHeldOpen)
	c.Reset(`{"key":"a"}`)
	wantStreamed(t, stream, api.EventClosed)
	wantStreamed(t, stream, api.EventReset)
}
