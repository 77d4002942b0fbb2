package caddybreaker

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/caddybreaker/caddy-breaker/internal/api"
	"github.com/caddybreaker/caddy-breaker/internal/holds"
)

func init() {
	caddy.RegisterModule(adminAPI{})
}

const maxAdminBody = 64 << 10

// adminAPI serves /circuit_breaker/ on Caddy's admin endpoint. It has no state:
// each call reads the running config, which after a failed reload is the old one.
type adminAPI struct{}

// CaddyModule returns the Caddy module information.
func (adminAPI) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{
		ID:  "admin.api.circuit_breaker",
		New: func() caddy.Module { return new(adminAPI) },
	}
}

var adminCalls = []struct {
	method, name string
	serve        func(http.ResponseWriter, *http.Request) error
}{
	{http.MethodGet, "circuits", serveCircuits},
	{http.MethodGet, "history", serveHistory},
	{http.MethodPost, "reset", serveReset},
	{http.MethodPost, "open", serveHold(holds.Open)},
	{http.MethodPost, "close", serveHold(holds.Closed)},
	{http.MethodPost, "release", serveRelease},
}

// Provision registers the metrics.
func (adminAPI) Provision(ctx caddy.Context) error { return registerMetrics(ctx) }

// Routes returns the admin routes.
func (adminAPI) Routes() []caddy.AdminRoute {
	return []caddy.AdminRoute{{Pattern: api.Prefix, Handler: caddy.AdminHandlerFunc(serveAdmin)}}
}

func serveAdmin(w http.ResponseWriter, r *http.Request) error {
	var known []string
	for _, call := range adminCalls {
		known = append(known, call.method+" "+api.Prefix+call.name)
		if strings.TrimSuffix(r.URL.Path, "/") != api.Prefix+call.name {
			continue
		}
		if r.Method != call.method {
			w.Header().Set("Allow", call.method)
			return apiError(http.StatusMethodNotAllowed, "%s takes %s, not %s", call.name, call.method, r.Method)
		}
		return call.serve(w, r)
	}
	return apiError(http.StatusNotFound, "unknown call; the calls are %s", strings.Join(known, ", "))
}

func apiError(status int, format string, args ...any) error {
	return caddy.APIError{HTTPStatus: status, Err: fmt.Errorf(format, args...)}
}

// readJSON reads one object with known fields, whatever the Content-Type.
func readJSON[T any](w http.ResponseWriter, r *http.Request, into *T, usage string) error {
	// Windows saves a file with a byte-order mark. Package json would turn bytes
	// that aren't UTF-8 into another name.
	body, err := io.ReadAll(transform.NewReader(http.MaxBytesReader(w, r.Body, maxAdminBody), unicode.BOMOverride(encoding.UTF8Validator)))
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		return apiError(http.StatusRequestEntityTooLarge, "the body is over %d bytes; it is %s", maxAdminBody, usage)
	}
	switch {
	case err != nil:
	case r.URL.RawQuery != "": // ignoring one would select more than was meant
		err = errors.New("this call takes no query parameters")
	case len(body) == 0:
		err = errors.New("the body is empty")
	default:
		err = unmarshalWithoutNulls(body, into)
	}
	if err != nil {
		return apiError(http.StatusBadRequest, "%v; the body is %s", err, usage)
	}
	return nil
}

// unmarshalWithoutNulls refuses null, which would read as "left out" and so match everything.
func unmarshalWithoutNulls[T any](body []byte, into *T) error {
	var fields map[string]json.RawMessage
	if err := json.Unmarshal(body, &fields); err != nil {
		return fmt.Errorf("the body is not a JSON object: %w", err)
	}
	for name, value := range fields {
		if string(value) == "null" {
			return fmt.Errorf("%q is null", name)
		}
	}
	return caddy.StrictUnmarshalJSON(body, into)
}

func writeJSON[T any](w http.ResponseWriter, answer T) error {
	w.Header().Set("Content-Type", "application/json")
	return json.NewEncoder(w).Encode(answer)
}

var _ caddy.AdminRouter = (*adminAPI)(nil)
