package main

import (
	"net/http"

	"github.com/caddybreaker/caddy-breaker/bench/internal/report"
	"github.com/caddybreaker/caddy-breaker/bench/internal/rig"
	"github.com/caddybreaker/caddy-breaker/bench/internal/wire"
)

func init() {
	const (
		guarded = "circuit_breaker\n" + bareProxy
		keyed   = "circuit_breaker {\nkey header X-Tenant\n}\n" + bareProxy
		layered = "circuit_breaker {\nretry\nbulkhead 100\n}\n" + bareProxy
		// Both sides of a refusal stay down for the whole measurement.
		tripped = "circuit_breaker {\ncooldown 1h\n}\n" + bareProxy
		passive = "reverse_proxy UPSTREAM {\nfail_duration 1h\nmax_fails 5\nunhealthy_status 5xx\n}"
	)
	bare := site{"bare `reverse_proxy`", bareProxy}
	small, down := wire.Response(http.StatusOK, 1<<10), wire.Response(http.StatusServiceUnavailable, 0)
	get := repeat(wire.Request("GET", "/items/42", 0))

	register(suite{name: "proxy", order: 20, benchmarks: []benchmark{
		{"control", throughput{
			measure: "Control: a bare `reverse_proxy` on both sides",
			ours:    bareProxy, peer: bare, traffic: get, answer: small,
		}.run},
		{"floor", throughput{
			measure: "Floor: Caddy's own `vars` in place of `circuit_breaker`",
			ours:    "vars a b\n" + bareProxy, peer: bare, traffic: get, answer: small,
		}.run},
		{"healthy", throughput{
			measure: "Healthy GETs of 1 KiB, default settings", target: report.AtLeast(0.97),
			ours: guarded, peer: bare, traffic: get, answer: small,
		}.run},
		{"browser", throughput{
			measure: "The same with a browser's headers", target: report.AtLeast(0.97),
			ours: guarded, peer: bare, traffic: repeat(wire.Request("GET", "/items/42", 0, browserHeaders...)), answer: small,
		}.run},
		{"h2", throughput{
			measure: "Healthy GETs of 1 KiB from an HTTP/2 client", target: report.AtLeast(0.97),
			ours: guarded, peer: bare, traffic: getOverH2("/items/42"), answer: small,
		}.run},
		{"large", throughput{
			measure: "Healthy GETs of 512 KiB, default settings", target: report.AtLeast(0.97),
			ours: guarded, peer: bare, traffic: get, answer: wire.Response(http.StatusOK, 512<<10),
		}.run},
		{"keyed", throughput{
			measure: "Healthy GETs, `key header`, 10,000 keys", target: report.AtLeast(0.97),
			ours: keyed, peer: bare, traffic: repeat(tenantRequests()...), answer: small,
		}.run},
		{"layers-get", throughput{
			measure: "Healthy GETs, `retry` and `bulkhead`", target: report.AtLeast(0.95),
			ours: layered, peer: bare, traffic: get, answer: small,
		}.run},
		{"layers-post", throughput{
			measure: "Healthy POSTs of 64 KiB, `retry` and `bulkhead`", target: report.AtLeast(0.95),
			ours: layered, peer: bare, traffic: repeat(wire.Request("POST", "/items", 64<<10)), answer: small,
		}.run},
		{"refusal-passive", throughput{
			measure: "Refusals", target: report.AtLeast(2), refused: true,
			ours: tripped, peer: site{"passive health check", passive}, traffic: get, answer: down,
		}.run},
		{"refusal-passive-unlogged", throughput{
			measure: "Refusals, Caddy's log off", refused: true, globals: rig.NoLog,
			ours: tripped, peer: site{"passive health check", passive}, traffic: get, answer: down,
		}.run},
		{"refusal-respond", throughput{
			measure: "Refusals", target: report.AtLeast(0.9), refused: true,
			ours: tripped, peer: site{"`respond 503`", "respond 503"}, traffic: get, answer: down,
		}.run},
		{"refusal-same-bytes", throughput{
			measure: "Refusals", refused: true,
			ours: tripped, peer: site{"`header` and `respond` with the same answer", cannedRefusal}, traffic: get, answer: down,
		}.run},
		{"haproxy-healthy", throughput{
			measure: "Healthy GETs of 1 KiB, default settings",
			ours:    guarded, peer: site{name: "HAProxy"}, rival: haproxy, traffic: get, answer: small,
		}.run},
		{"haproxy-refusal", throughput{
			measure: "Refusals", refused: true,
			ours: tripped, peer: site{name: "HAProxy"}, rival: haproxy, traffic: get, answer: down,
		}.run},
		{"traefik-healthy", throughput{
			measure: "Healthy GETs of 1 KiB, default settings",
			ours:    guarded, peer: site{name: "Traefik"}, rival: traefik, traffic: get, answer: small,
		}.run},
		{"traefik-refusal", throughput{
			measure: "Refusals", refused: true,
			ours: tripped, peer: site{name: "Traefik"}, rival: traefik, traffic: get, answer: down,
		}.run},
	}})
}

// cannedRefusal sends what an open circuit does, with Caddy's own directives.
const cannedRefusal = `header {
	Cache-Control no-store
	Content-Type application/problem+json
	Proxy-Status "caddy; error=destination_unavailable"
	Retry-After 3600
}
respond <<JSON
{"type":"about:blank","title":"Service Unavailable","status":503,"detail":"The service is temporarily unavailable. Try again later."}

JSON 503`

// browserHeaders make fifteen with the four that every request has.
var browserHeaders = []string{
	"Accept-Language: en-GB,en;q=0.9,de;q=0.8",
	"Cookie: session=4f9c2d7e1b8a4c03a6d5e9f0b1c27384; theme=dark; consent=v2.analytics.ads; visitor=1.2.1834920471.1767225600",
	"Priority: u=1, i",
	"Referer: https://shop.example/items?page=2&sort=price",
	`Sec-Ch-Ua: "Chromium";v="140", "Not=A?Brand";v="24"`,
	"Sec-Ch-Ua-Mobile: ?0",
	`Sec-Ch-Ua-Platform: "Linux"`,
	"Sec-Fetch-Dest: empty",
	"Sec-Fetch-Mode: cors",
	"Sec-Fetch-Site: same-origin",
	"X-Requested-With: XMLHttpRequest",
}

func tenantRequests() (requests [][]byte) {
	for _, tenant := range tenants(10_000) {
		requests = append(requests, wire.Request("GET", "/items/42", 0, "X-Tenant: "+tenant))
	}
	return requests
}
