package e2e

import (
	"io"
	"net"
	"net/http"
	"net/http/fcgi"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/caddybreaker/caddy-breaker/internal/testkit"
)

func TestKeyedRequestSkipsProxiesInErrorRoutes(t *testing.T) {
	t.Parallel()
	p := newTill(t, "http://localhost:$port {\ncircuit_breaker {\nidempotency\n}\nreverse_proxy $bank\nhandle_errors {\nreverse_proxy $bank\n}\n}")
	p.answer(dropConnection)
	for range 2 {
		p.want(http.StatusBadGateway, p.Request(http.MethodPost, "http://localhost:$port/", "", "Idempotency-Key: k"))
	}
	p.wantRuns("k", 1)
}

func TestProxyInHandleResponseFailsTheLoadUnlessItOnlyReads(t *testing.T) {
	t.Parallel()
	p := newTill(t, tillSite("idempotency", "handle_response {\nreverse_proxy $bank {\nmethod GET\n}\n}"))
	if err := p.Reload(tillSite("idempotency", "handle_response {\nreverse_proxy $bank\n}")); err == nil || !strings.Contains(err.Error(), "handle_response") {
		t.Fatalf("got %v, want an error that names handle_response", err)
	}
}

func TestUpstreamsStillRunningIsNotTheAnswer(t *testing.T) {
	t.Parallel()
	p := newTill(t, tillSite("idempotency\nretry 2 {\nidempotency_key\n}"))
	var calls atomic.Int32
	p.answer(func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader([]int{http.StatusBadGateway, http.StatusConflict, http.StatusCreated}[calls.Add(1)-1])
	})
	p.pay(http.StatusConflict, "k", "/")
	p.wantReplay(p.pay(http.StatusCreated, "k", "/"), p.pay(http.StatusCreated, "k", "/"))
}

func TestRequestThatCannotBeSentLeavesItsKeyUnused(t *testing.T) {
	t.Parallel()
	p := newTill(t, tillSite("idempotency"))
	sendInParts(t, p.Caddy, "POST / HTTP/1.1\r\nHost: a\r\nIdempotency-Key: k\r\nTransfer-Encoding: chunked\r\nTrailer: a b\r\n\r\n1\r\nx\r\n0\r\n\r\n")
	p.wantRuns("k", 0)
	p.pay(http.StatusOK, "k", "/")
}

func TestStickyCookieIsNoCredential(t *testing.T) {
	t.Parallel()
	p := newTill(t, tillSite("idempotency", "lb_policy cookie"))
	first := p.pay(http.StatusOK, "k", "/", "Cookie: session=ada")
	sticky, _, _ := strings.Cut(first.Header.Get("Set-Cookie"), ";")
	p.wantReplay(first, p.pay(http.StatusOK, "k", "/", "Cookie: session=ada; "+sticky, "X-Trace-Id: 2"))
	p.pay(http.StatusUnprocessableEntity, "k", "/", "Cookie: session=bob; "+sticky)
}

func TestStackedDirectivesAgreeOnWhatWasProcessed(t *testing.T) {
	t.Parallel()
	p := newTill(t, `:$port {
		circuit_breaker outer {
			unprocessed 503
			retry 2
			idempotency {
				required
			}
		}
		circuit_breaker inner {
			idempotency
		}
		reverse_proxy $bank
	}`)
	p.pay(http.StatusServiceUnavailable, "k", "/?status=503")
	p.wantRuns("k", 2)
	p.pay(http.StatusOK, "k", "/")
	p.want(http.StatusBadRequest, p.Request(http.MethodPost, "/", "amount=20"))
}

func TestKeyedFastCGIStreamFlowsAndEndsInBoundedTime(t *testing.T) {
	t.Parallel()
	php := loopbackListener(t)
	go func() {
		_ = fcgi.Serve(php, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", "text/event-stream")
			flushText(w, firstEvent)
			<-t.Context().Done()
		}))
	}()
	p := newTill(t, ":$port {\ncircuit_breaker {\nidempotency\ntimeout 1s\n}\nphp_fastcgi $php\n}", testkit.Var("php", php.Addr().String()))
	res, err := p.Client.Do(p.order("k", "/a.php"))
	if err != nil {
		t.Fatal(err)
	}
	if _, err := io.ReadFull(res.Body, make([]byte, len(firstEvent))); err != nil {
		t.Fatal(err)
	}
	_ = res.Body.Close()
	p.wantTold(p.settled("k", "/a.php"), http.StatusBadGateway, "unknown")
}

func TestReplayedWriteDropsTheStaleCopy(t *testing.T) {
	t.Parallel()
	p := newTill(t, tillSite("idempotency\nstale"))
	p.pay(http.StatusOK, "k", "/")
	p.Get("/")
	p.pay(http.StatusOK, "k", "/")
	p.answer(replyBusy)
	wantNoCopy(t, p.Get("/"))
}

func TestPublicAnswerStaysPrivateWhereTheProxyAsksForEachCaller(t *testing.T) {
	t.Parallel()
	for _, line := range []string{"rewrite /users/{header.X-User}", "header_up Host {header.X-User}.internal"} {
		c, api := startAPI(t, siteOf(staleBreaker()+"reverse_proxy $api {\n"+line+"\n}"))
		wantOnlyFor(t, c, api, answeredWith(publicly), "X-User: ada", "X-User: bob")
	}
	c, api := startAPI(t, siteOf(staleBreaker()+"reverse_proxy {\ndynamic a 127.0.0.1 {header.X-Port}\n}"))
	_, port, _ := net.SplitHostPort(api.Addr)
	wantOnlyFor(t, c, api, answeredWith(publicly), "X-Port: "+port, "X-Port: 0"+port)
}
