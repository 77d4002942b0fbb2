// Package routes finds the proxies that a directive covers and puts a guard
// around each. It is the part that depends on how Caddy provisions routes, and
// the first to look at when Caddy changes.
//
// Ordinary middleware can't guard proxies alone: ordered before handle it would
// also wrap file_server, and ordered after, it would never run. So it takes two
// steps. While a directive is provisioned, the handlers after it are still JSON,
// and [Surrounder.Surround] wraps each proxy there. Once all are provisioned,
// [Covers] works out which directive reaches which guard, and by what matchers.
package routes

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/intercept"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
)

// A Guard is the handler that stands in a proxy's place.
type Guard interface {
	caddyhttp.MiddlewareHandler
	Proxy() *reverseproxy.Handler
}

// A Surrounder wraps the proxies of one config.
type Surrounder struct {
	// GuardName is the guard's handler module, which takes the proxy's fields as "proxy".
	GuardName string
	// NewGuard makes a guard for a proxy that is already provisioned.
	NewGuard func(*reverseproxy.Handler) Guard

	servers []*caddyhttp.Server
	done    map[*caddyhttp.Route]bool // lists of routes, by their first
	mapped  map[*caddyhttp.Server]map[string]bool
}

// Servers returns the servers that have a directive.
func (s *Surrounder) Servers() []*caddyhttp.Server { return s.servers }

// Surround wraps the proxies in the block of the directive that ctx is
// provisioning, in its fallback and in the server's error and named routes. A guard that no
// directive reaches only passes requests on.
func (s *Surrounder) Surround(ctx caddy.Context) error {
	server, ok := ctx.Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server)
	ancestors := ctx.Modules()
	if !ok || len(ancestors) < 2 {
		return nil
	}
	if s.done == nil {
		s.done = make(map[*caddyhttp.Route]bool)
	}
	directive, parent := ancestors[len(ancestors)-1], ancestors[len(ancestors)-2]
	for _, list := range slices.Concat(listsOf(parent, server), listsOf(directive, server)) {
		if len(list) > 0 && !s.done[&list[0]] {
			s.done[&list[0]] = true
			for i := range list {
				s.wrapAll(list[i].HandlersRaw)
			}
		}
	}
	if slices.Contains(s.servers, server) {
		return nil
	}
	s.servers = append(s.servers, server)

	if server.Errors != nil {
		for i := range server.Errors.Routes {
			s.wrapAll(server.Errors.Routes[i].HandlersRaw)
			if err := s.wrapProvisioned(ctx, &server.Errors.Routes[i], nil); err != nil {
				return fmt.Errorf("error route %d: %w", i, err)
			}
		}
	}
	var metrics *caddyhttp.Metrics
	for _, ancestor := range ancestors {
		if app, ok := ancestor.(*caddyhttp.App); ok {
			metrics = app.Metrics
		}
	}
	for name, route := range server.NamedRoutes {
		s.wrapAll(route.HandlersRaw)
		if err := s.wrapProvisioned(ctx, route, metrics); err != nil {
			return fmt.Errorf("named route %s: %w", name, err)
		}
	}
	if server.NamedRoutes == nil {
		server.NamedRoutes = make(map[string]*caddyhttp.Route)
	}
	server.NamedRoutes[checkpoint] = &caddyhttp.Route{HandlersRaw: []json.RawMessage{fmt.Appendf(nil, `{"handler":%q}`, s.GuardName)}}
	return nil
}

// checkpoint is a named route that nothing invokes, with a guard that has no
// proxy. Caddy provisions named routes last, and has no other hook for that moment.
const checkpoint = "circuit_breaker checks"

// HasCheckpoint reports whether Surround has given the server its guard without a proxy.
func HasCheckpoint(server *caddyhttp.Server) bool { return server.NamedRoutes[checkpoint] != nil }

// listsOf returns the lists of routes that a module runs, the main one first.
func listsOf(module any, server *caddyhttp.Server) []caddyhttp.RouteList {
	var lists []caddyhttp.RouteList
	var errorRoutes *caddyhttp.HTTPErrorConfig
	var responseHandlers []caddyhttp.ResponseHandler
	switch module := module.(type) {
	case *caddyhttp.App:
		lists, errorRoutes = append(lists, server.Routes), server.Errors
	case *caddyhttp.Subroute:
		lists, errorRoutes = append(lists, module.Routes), module.Errors
	case Directive:
		lists = append(lists, module.FallbackRoutes())
	case Guard:
		if proxy := module.Proxy(); proxy != nil { // the checkpoint has none
			responseHandlers = proxy.HandleResponse
		}
	case *reverseproxy.Handler:
		responseHandlers = module.HandleResponse
	case *intercept.Intercept:
		responseHandlers = module.HandleResponse
	}
	if errorRoutes != nil {
		lists = append(lists, errorRoutes.Routes)
	}
	for _, handler := range responseHandlers {
		lists = append(lists, handler.Routes)
	}
	return lists
}

// wrapAll edits in place, for Caddy may be half-way through the same slice.
func (s *Surrounder) wrapAll(handlers []json.RawMessage) {
	for i, handler := range handlers {
		if !bytes.Contains(handler, []byte(`"reverse_proxy"`)) {
			continue
		}
		// What doesn't parse stays as it is, for Caddy to report in its own words.
		if wrapped, err := s.wrap(handler); err == nil {
			handlers[i] = wrapped
		}
	}
}

// object keeps every field, so that Caddy still sees the unknown ones.
type object = map[string]json.RawMessage

func (s *Surrounder) wrap(raw json.RawMessage) (json.RawMessage, error) {
	var handler object
	if err := json.Unmarshal(raw, &handler); err != nil {
		return nil, err
	}
	switch string(handler["handler"]) {
	case `"reverse_proxy"`:
		delete(handler, "handler")
		return json.Marshal(struct {
			Handler string `json:"handler"`
			Proxy   object `json:"proxy"`
		}{s.GuardName, handler})
	case `"subroute"`:
		err := edit(handler, "routes", func(routes []object) {
			for _, route := range routes {
				_ = edit(route, "handle", s.wrapAll) // a route may have none
			}
		})
		if err != nil {
			return nil, err
		}
		return json.Marshal(handler)
	default:
		return raw, nil
	}
}

func edit[T any](in object, field string, change func([]T)) error {
	var list []T
	if err := json.Unmarshal(in[field], &list); err != nil {
		return err
	}
	change(list)
	edited, err := json.Marshal(list)
	if err == nil {
		in[field] = edited
	}
	return err
}

// wrapProvisioned is for routes that came before a named route with the directive.
func (s *Surrounder) wrapProvisioned(ctx caddy.Context, route *caddyhttp.Route, metrics *caddyhttp.Metrics) error {
	changed := false
	for i, handler := range route.Handlers {
		switch handler := handler.(type) {
		case *reverseproxy.Handler:
			route.Handlers[i], changed = s.NewGuard(handler), true
		case *caddyhttp.Subroute:
			for j := range handler.Routes {
				if err := s.wrapProvisioned(ctx, &handler.Routes[j], nil); err != nil {
					return err
				}
			}
		}
	}
	if !changed {
		return nil
	}
	return route.ProvisionHandlers(ctx, metrics) // only compiles them again
}
