package attempt

import (
	"context"
	"maps"
	"net/http"
	"sync"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// triedVars is the context of one try, with its own copy of the request's vars.
// A dial can outlive its try and reads them, and they have no lock against a
// retry, a fallback or handle_errors. Most tries dial nothing and succeed, and so need no copy.
type triedVars struct {
	context.Context
	once sync.Once
	vars map[string]any
}

// isolate makes v the context of r, which is the try's own.
func (v *triedVars) isolate(r *http.Request) {
	v.Context = r.Context()
	*r = *r.WithContext(v)
}

func (v *triedVars) Value(key any) any {
	if key == caddyhttp.VarsCtxKey {
		v.freeze()
		return v.vars
	}
	return v.Context.Value(key)
}

// freeze makes the copy. Call it before anything but the try's own answer follows.
func (v *triedVars) freeze() {
	v.once.Do(func() {
		vars, _ := v.Context.Value(caddyhttp.VarsCtxKey).(map[string]any)
		v.vars = maps.Clone(vars)
	})
}
