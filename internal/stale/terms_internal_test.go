package stale

import (
	"testing"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
)

func TestAnUpstreamThatMayBeNamedByTheRequestMakesCopiesPersonal(t *testing.T) {
	for source, want := range map[reverseproxy.UpstreamSource]bool{
		&reverseproxy.AUpstreams{Name: "api.internal"}:                     false,
		&reverseproxy.SRVUpstreams{Name: "{http.request.header.X-Tenant}"}: true,
		new(reverseproxy.MultiUpstreams):                                   true,
	} {
		if got := isPersonalised(nil, &reverseproxy.Handler{DynamicUpstreams: source}); got != want {
			t.Errorf("%T: got %t, want %t", source, got, want)
		}
	}
}
