package attempt

import (
	"net/http"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy/fastcgi"
)

// A Proxy is a provisioned reverse_proxy, prepared for attempts.
//
// It runs shallow copies of the handler. They share the original's upstreams,
// connections and health, but reach the transport through us, which shows what
// the upstream really did. The original stays untouched, since its health
// checker is already running.
type Proxy struct {
	original *reverseproxy.Handler
	upstream http.RoundTripper    // the original's transport
	only     reverseproxy.Handler // for a request whose answer no layer may replace
	first    reverseproxy.Handler // for any other's first attempt
	again    reverseproxy.Handler // for the rest: no retries of its own, which would multiply ours
	deliver  reverseproxy.Handler // passes a held answer through header_down and handle_response

	editsHeaders bool
}

// NewProxy prepares a provisioned handler.
func NewProxy(h *reverseproxy.Handler) *Proxy {
	p := &Proxy{original: h, upstream: h.Transport, only: *h, editsHeaders: h.Headers != nil && h.Headers.Response != nil}
	if _, ok := h.Transport.(*fastcgi.Transport); ok {
		p.upstream = cancellable{h.Transport}
	}

	logLazily(&p.only)
	p.only.Transport = newTransport(p)
	if h.LoadBalancing.TryDuration > 0 || h.LoadBalancing.Retries > 0 {
		balancing := *h.LoadBalancing
		balancing.SelectionPolicy = interruptibleSelector{balancing.SelectionPolicy}
		p.only.LoadBalancing = &balancing
	}

	p.first = p.only
	p.first.HandleResponse = append(skipHeld(), h.HandleResponse...)

	p.again = p.first
	p.again.LoadBalancing = &reverseproxy.LoadBalancing{SelectionPolicy: h.LoadBalancing.SelectionPolicy}

	p.deliver = *h
	p.deliver.Transport = heldAnswer{p}
	p.deliver.LoadBalancing = &reverseproxy.LoadBalancing{SelectionPolicy: heldAnswer{p}}
	p.deliver.HealthChecks, p.deliver.DynamicUpstreams, p.deliver.RequestBuffers = nil, nil, 0
	return p
}

// attemptOf finds the attempt that a request of this proxy belongs to.
func (p *Proxy) attemptOf(r *http.Request) *attempt {
	return r.Context().Value(p).(*attempt)
}

// transport stands between the proxy and its real transport.
type transport struct {
	proxy *Proxy
	// The proxy asks its transport these two things for each request.
	proxyProtocol, requiresLength bool
}

func newTransport(p *Proxy) *transport {
	t := &transport{proxy: p}
	if inner, ok := p.original.Transport.(reverseproxy.ProxyProtocolTransport); ok {
		t.proxyProtocol = inner.ProxyProtocolEnabled()
	}
	if inner, ok := p.original.Transport.(reverseproxy.ContentLengthRequiredTransport); ok {
		t.requiresLength = inner.RequiresContentLength()
	}
	return t
}

func (t *transport) RoundTrip(r *http.Request) (*http.Response, error) {
	return t.proxy.attemptOf(r).roundTrip(r)
}

func (t *transport) ProxyProtocolEnabled() bool  { return t.proxyProtocol }
func (t *transport) RequiresContentLength() bool { return t.requiresLength }

// interruptibleSelector ends the proxy's wait for an available upstream, which
// heeds no context, by sending a cancelled request on to the transport.
type interruptibleSelector struct{ reverseproxy.Selector }

func (s interruptibleSelector) Select(pool reverseproxy.UpstreamPool, r *http.Request, w http.ResponseWriter) *reverseproxy.Upstream {
	upstream := s.Selector.Select(pool, r, w)
	if upstream == nil && r.Context().Err() != nil {
		return noUpstream()
	}
	return upstream
}

var (
	_ reverseproxy.ProxyProtocolTransport         = (*transport)(nil)
	_ reverseproxy.ContentLengthRequiredTransport = (*transport)(nil)
)
