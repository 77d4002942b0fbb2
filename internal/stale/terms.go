package stale

import (
	"math"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/headers"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"golang.org/x/net/http/httpguts"

	"github.com/caddybreaker/caddy-breaker/internal/refusal"
)

// maxVary bounds the names in a shape, which a page holds without being weighed for them.
const maxVary = 256

// terms are what an answer's headers allow.
type terms struct {
	Shape shape
	// InitialAge and Freshness are RFC 9111's age_value and freshness_lifetime.
	InitialAge, Freshness time.Duration
	// Life is how long after its arrival the copy may serve, whatever the TTL.
	Life time.Duration
}

// termsOf reports whether a 200 may be kept, and how. sent is its header as it
// leaves the proxy, and upstream as it came in.
func termsOf(sent view, upstream http.Header, proxy *reverseproxy.Handler) (t terms, ok bool) {
	lines := sent.values("Cache-Control")
	control := parseCacheControl(lines)
	if len(lines) == 0 { // handle_response drops headers that nobody meant to overrule
		control = parseCacheControl(upstream["Cache-Control"])
		control.public = false
	}
	if control.noStore || control.noReuse || len(upstream["Set-Cookie"]) > 0 || isStream(sent.header) {
		return t, false
	}

	vary := varyNames(sent, upstream)
	if len(vary) > 0 {
		t.Shape.Vary = strings.Join(vary, ",")
	}
	t.Shape.Public = control.public && !isPersonalised(vary, proxy)

	age, _, _ := strings.Cut(sent.first("Age"), ",")
	t.InitialAge, t.Freshness, t.Life = seconds(strings.TrimSpace(age)), freshness(control, sent), math.MaxInt64
	switch {
	case control.staleIfError != unset:
		t.Life = t.Freshness + control.staleIfError - t.InitialAge
	case control.sMaxAge != unset: // implies proxy-revalidate (RFC 9111, 5.2.2.10)
		t.Life = t.Freshness - t.InitialAge
	}
	return t, t.Life > 0 && !slices.ContainsFunc(vary, namesNoHeader) && len(t.Shape.Vary) <= maxVary
}

// namesNoHeader reports whether a member of Vary leaves open what the answer depends on.
func namesNoHeader(member string) bool {
	return member == "*" || !httpguts.ValidHeaderFieldName(member)
}

func freshness(control cacheControl, sent view) time.Duration {
	switch {
	case control.sMaxAge != unset:
		return control.sMaxAge
	case control.maxAge != unset:
		return control.maxAge
	case sent.first("Expires") == "":
		return 0
	}
	expires, _ := http.ParseTime(sent.first("Expires")) // an invalid date is in the past
	date, err := http.ParseTime(sent.first("Date"))
	if err != nil {
		date = time.Now()
	}
	return min(max(expires.Sub(date), 0), longest)
}

// varyNames returns the request headers that the answer depends on, sorted.
func varyNames(sent view, upstream http.Header) (names []string) {
	for _, lines := range [...][]string{sent.values("Vary"), upstream["Vary"]} {
		for _, line := range lines {
			for name := range strings.SplitSeq(line, ",") {
				if name = strings.TrimSpace(name); name != "" {
					names = append(names, http.CanonicalHeaderKey(name))
				}
			}
		}
	}
	if sent.first("Content-Encoding") != "" { // whether or not the upstream says so
		names = append(names, "Accept-Encoding")
	}
	slices.Sort(names)
	return slices.Compact(names)
}

var streamTypes = []string{"text/event-stream", "multipart/x-mixed-replace"}

func isStream(header http.Header) bool {
	if len(header["Trailer"]) > 0 || refusal.IsGRPC(header) || caddyhttp.IsIncremental(header) {
		return true
	}
	return slices.ContainsFunc(header["Content-Type"], func(value string) bool {
		mediaType, _, _ := strings.Cut(value, ";")
		return slices.Contains(streamTypes, strings.ToLower(strings.TrimSpace(mediaType)))
	})
}

// isPersonalised reports whether the proxy itself makes a public answer one
// caller's, where we never see it: by asking for another URL, by filling in a
// request header that the answer varies on, or a response header.
func isPersonalised(vary []string, proxy *reverseproxy.Handler) bool {
	if slices.Contains(vary, "X-Forwarded-For") || proxy.Rewrite != nil && usesRequest(proxy.Rewrite.URI) || dialsByRequest(proxy) {
		return true
	}
	rules := proxy.Headers
	if rules == nil {
		return false
	}
	selecting := append([]string{"Host", "X-Forwarded-Host", "X-Forwarded-Proto"}, vary...)
	return fillsIn(rules.Request, func(name string) bool { return slices.Contains(selecting, http.CanonicalHeaderKey(name)) }) ||
		rules.Response != nil && fillsIn(rules.Response.HeaderOps, func(name string) bool { return !isPerRequest(http.CanonicalHeaderKey(name)) })
}

// dialsByRequest reports whether the upstream's address, or the name that is looked up for it, comes from the request.
func dialsByRequest(proxy *reverseproxy.Handler) bool {
	var lookedUp bool
	switch source := proxy.DynamicUpstreams.(type) {
	case *reverseproxy.AUpstreams:
		lookedUp = usesRequest(source.Name) || usesRequest(source.Port)
	case *reverseproxy.SRVUpstreams:
		lookedUp = usesRequest(source.Name) || usesRequest(source.Service) || usesRequest(source.Proto)
	case *reverseproxy.MultiUpstreams:
		lookedUp = true // it hides its sources
	}
	return lookedUp || slices.ContainsFunc(proxy.Upstreams, func(u *reverseproxy.Upstream) bool { return usesRequest(u.Dial) })
}

// fillsIn reports whether ops give a header that matters a value from the request.
func fillsIn(ops *headers.HeaderOps, matters func(name string) bool) bool {
	if ops == nil {
		return false
	}
	for _, fields := range [...]http.Header{ops.Set, ops.Add} {
		for name, values := range fields {
			if slices.ContainsFunc(values, usesRequest) && matters(name) {
				return true
			}
		}
	}
	for name, replacements := range ops.Replace {
		for _, replacement := range replacements {
			if usesRequest(replacement.Replace) && (name == "*" || matters(name)) {
				return true
			}
		}
	}
	return false
}

// impersonal are the starts of placeholders that are the same for all callers of a URL.
var impersonal = []string{"env.", "system.", "time.", "http.reverse_proxy.upstream.", "http.request.host", "http.request.scheme}", "http.request.uri"}

func usesRequest(value string) bool {
	for {
		var found bool
		if _, value, found = strings.Cut(value, "{"); !found {
			return false
		}
		if !strings.HasPrefix(value, `"`) && // JSON, as in a NEL header
			!slices.ContainsFunc(impersonal, func(start string) bool { return strings.HasPrefix(value, start) }) {
			return true
		}
	}
}
