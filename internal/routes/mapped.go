package routes

import (
	"encoding/json"
	"regexp"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	maphandler "github.com/caddyserver/caddy/v2/modules/caddyhttp/map"
)

var destinationsField = regexp.MustCompile(`"destinations"\s*:\s*(\[[^\]]*\])`)

// IsMapped reports whether a map handler on the server that ctx is provisioning
// defines a placeholder.
func (s *Surrounder) IsMapped(ctx caddy.Context, placeholder string) bool {
	server, ok := ctx.Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server)
	if !ok {
		return false
	}
	if s.mapped == nil {
		s.mapped = make(map[*caddyhttp.Server]map[string]bool)
	}
	if s.mapped[server] == nil {
		s.mapped[server] = mappedOn(server)
	}
	return s.mapped[server][placeholder]
}

// mappedOn returns what a server's map handlers define, provisioned yet or not.
func mappedOn(server *caddyhttp.Server) map[string]bool {
	mapped := make(map[string]bool)
	define := func(destinations []string) {
		for _, destination := range destinations {
			mapped[strings.Trim(destination, "{}")] = true
		}
	}
	routes := slices.Concat(listsOf((*caddyhttp.App)(nil), server)...)
	for _, route := range server.NamedRoutes {
		routes = append(routes, *route)
	}
	for i := 0; i < len(routes); i++ { // it grows
		for _, raw := range routes[i].HandlersRaw {
			for _, match := range destinationsField.FindAllSubmatch(raw, -1) {
				var destinations []string
				_ = json.Unmarshal(match[1], &destinations) // Caddy reports it
				define(destinations)
			}
		}
		for _, handler := range routes[i].Handlers {
			if mapper, ok := handler.(*maphandler.Handler); ok {
				define(mapper.Destinations)
			}
			routes = append(routes, slices.Concat(listsOf(handler, server)...)...)
		}
	}
	return mapped
}
