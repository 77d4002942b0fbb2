package routes

import (
	"bytes"
	"net/http"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/headers"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
)

// MayProxy reports whether routes that are not provisioned yet could lead to a proxy.
func MayProxy(routes caddyhttp.RouteList) bool {
	for _, route := range routes {
		for _, handler := range route.HandlersRaw {
			if bytes.Contains(handler, []byte(`"reverse_proxy"`)) || bytes.Contains(handler, []byte(`"invoke"`)) {
				return true
			}
		}
	}
	return false
}

// Upstreams describes where a guard's proxy sends requests.
func Upstreams(guard Guard) string {
	proxy := guard.Proxy()
	var dials []string
	for _, upstream := range proxy.Upstreams {
		dials = append(dials, upstream.Dial)
	}
	if proxy.DynamicUpstreams != nil {
		dials = append(dials, "dynamic("+digestOf(proxy.DynamicUpstreams)+")")
	}
	slices.Sort(dials)
	return strings.Join(dials, ",")
}

// ResendsWrites reports whether a proxy may send a POST or PATCH again after it
// could have arrived: by lb_retry_match, without which Caddy does that only for
// GET, or to another proxy in handle_response.
func ResendsWrites(proxy *reverseproxy.Handler) bool {
	if slices.ContainsFunc(proxy.HandleResponse, func(h caddyhttp.ResponseHandler) bool { return proxiesWrites(h.Routes) }) {
		return true
	}
	excludesWrites := func(matcher any) bool {
		methods, ok := matcher.(*caddyhttp.MatchMethod)
		return ok && !slices.Contains(*methods, http.MethodPost) && !slices.Contains(*methods, http.MethodPatch)
	}
	balancing := proxy.LoadBalancing
	return (balancing.Retries > 0 || balancing.TryDuration > 0) &&
		slices.ContainsFunc(balancing.RetryMatch, func(set caddyhttp.MatcherSet) bool { return !slices.ContainsFunc(set, excludesWrites) })
}

func proxiesWrites(routes caddyhttp.RouteList) bool {
	return slices.ContainsFunc(routes, func(route caddyhttp.Route) bool {
		return slices.ContainsFunc(route.Handlers, func(handler caddyhttp.MiddlewareHandler) bool {
			switch handler := handler.(type) {
			case *caddyhttp.Subroute:
				return proxiesWrites(handler.Routes)
			case Guard:
				return !OnlyReads(handler.Proxy())
			case *reverseproxy.Handler:
				return !OnlyReads(handler)
			default:
				return false
			}
		})
	})
}

// OnlyReads reports whether a proxy turns every request into a GET.
func OnlyReads(proxy *reverseproxy.Handler) bool {
	return proxy.Rewrite != nil && strings.EqualFold(proxy.Rewrite.Method, http.MethodGet)
}

// IsForwardAuth recognises forward_auth, written short or long: a proxy that
// asks at another URL and, on a 2xx, only copies headers and lets the request go on.
func IsForwardAuth(proxy *reverseproxy.Handler) bool {
	return proxy.Rewrite != nil && slices.ContainsFunc(proxy.HandleResponse, func(h caddyhttp.ResponseHandler) bool {
		return h.StatusCode == "" && (h.Match == nil || h.Match.Match(200, nil)) && onlyEditsRequest(h.Routes)
	})
}

func onlyEditsRequest(routes caddyhttp.RouteList) bool {
	for _, route := range routes {
		for _, handler := range route.Handlers {
			switch handler := handler.(type) {
			case *headers.Handler, *caddyhttp.VarsMiddleware:
			case *caddyhttp.Subroute:
				if !onlyEditsRequest(handler.Routes) {
					return false
				}
			default:
				return false
			}
		}
	}
	return true
}
