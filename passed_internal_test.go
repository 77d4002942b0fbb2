package caddybreaker

import (
	"context"
	"net/http"
	"testing"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddybreaker/caddy-breaker/internal/fallback"
)

// A dial that outlives its request reads the vars without a lock.
func TestNothingWritesTheVarsOnceAProxyHasRun(t *testing.T) {
	h := new(Handler)
	h.alone = &passed{directive: h}
	for name, test := range map[string]struct {
		begin func(*http.Request) func()
		want  passed
	}{
		"fallback": {func(r *http.Request) func() { return enterFallback(r, new(fallback.Run)) }, passed{directive: h}},
		"pin":      {preparePin, passed{pinned: true}},
	} {
		vars := map[string]any{passedVar: h.alone}
		r := new(http.Request).WithContext(context.WithValue(t.Context(), caddyhttp.VarsCtxKey, vars))
		end := test.begin(r)
		before := vars[passedVar]
		if end(); vars[passedVar] != before {
			t.Errorf("%s: the vars were written", name)
		}
		if *lastPassed(r) != test.want || *h.alone != (passed{directive: h}) {
			t.Errorf("%s: the request has %+v and other requests %+v", name, lastPassed(r), h.alone)
		}
	}
}
