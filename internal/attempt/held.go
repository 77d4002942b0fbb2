package attempt

import (
	"bytes"
	"io"
	"net/http"
	"sync"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
)

// An answer is held back at the transport. The proxy gets a stand-in with the
// same status, so that its passive health checks count it, and writes nothing of
// it. If no layer has anything better, the real answer goes through the proxy
// later. So nothing of a discarded answer can reach the client, and none is
// too large to hold.

// heldMark is no valid header name, so no upstream can send it.
const heldMark = ":held"

// An error page is small and comes with its headers; any other isn't worth a wait.
const (
	shelfSize = 64 << 10
	shelfWait = 100 * time.Millisecond
)

// skipHeld is a handle_response that makes the proxy drop a stand-in.
var skipHeld = sync.OnceValue(func() []caddyhttp.ResponseHandler {
	routes := caddyhttp.RouteList{{Handlers: []caddyhttp.MiddlewareHandler{silence{}}}}
	_ = routes.ProvisionHandlers(caddy.Context{}, nil) // loads no module, so it can't fail
	return []caddyhttp.ResponseHandler{{Match: &caddyhttp.ResponseMatcher{Headers: http.Header{heldMark: {}}}, Routes: routes}}
})

type silence struct{}

func (silence) ServeHTTP(http.ResponseWriter, *http.Request, caddyhttp.Handler) error { return nil }

func (a *attempt) holdBack(r *http.Request) *http.Response {
	dial, _ := reverseproxy.GetDialInfo(r.Context())
	a.upstream, a.outcome.held = dial.Upstream, a
	a.x.hold(a)

	standIn := *a.response
	standIn.Header, standIn.Body = standIn.Header.Clone(), http.NoBody
	standIn.Header[heldMark] = []string{""}
	return &standIn
}

// dropAnswer forgets an answer that the proxy itself has passed over.
func (a *attempt) dropAnswer() {
	if a.x.held == a {
		a.x.held = nil
		_ = a.response.Body.Close()
	}
	a.response, a.outcome = nil, Outcome{reached: a.outcome.reached}
}

// discard ends a held answer. Cancelling first keeps Close from waiting.
func (a *attempt) discard() {
	a.cancel(errStopped)
	if a.response != nil {
		_ = a.response.Body.Close()
		a.response = nil
	}
}

// Discard ends the answer that is held back, if there is one.
func (o *Outcome) Discard() {
	if o.Held() {
		o.held.discard()
	}
}

// Shelve frees a held answer's connection for the next attempt. A small answer
// moves into memory and stays held; any other is discarded.
func (o *Outcome) Shelve() {
	if !o.Held() {
		return
	}
	a := o.held
	timer := time.AfterFunc(shelfWait, a.WaitOver)
	defer timer.Stop()
	body, err := io.ReadAll(io.LimitReader(a.response.Body, shelfSize))
	if err != nil || len(body) == shelfSize {
		a.discard()
		return
	}
	_ = a.response.Body.Close()
	a.response.Body = io.NopCloser(bytes.NewReader(body))
}

func (a *attempt) deliver() error {
	a.x.commit()
	r := a.x.R.WithContext(a)
	return a.x.proxy.deliver.ServeHTTP(a.x.W, r, a.x.Next)
}

// heldAnswer is the balancer and the transport of a delivery.
type heldAnswer struct{ proxy *Proxy }

func (h heldAnswer) Select(_ reverseproxy.UpstreamPool, r *http.Request, _ http.ResponseWriter) *reverseproxy.Upstream {
	return h.proxy.attemptOf(r).upstream
}

func (h heldAnswer) RoundTrip(r *http.Request) (*http.Response, error) {
	return h.proxy.attemptOf(r).response, nil
}
