package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/caddybreaker/caddy-breaker/internal/testkit"
)

// tripSnippet makes "import trip [<matcher>] [<name>]" a breaker that opens on
// the first failure and stays open.
const tripSnippet = `(trip) {
	circuit_breaker {args[:]} {
		threshold 1
		cooldown 1h
		{block}
	}
}
`

// startSites runs a Caddyfile with the trip snippet and the upstreams $a, $b and $c.
func startSites(t *testing.T, sites string, options ...testkit.Option) *testkit.Caddy {
	t.Helper()
	for _, name := range []string{"a", "b", "c"} {
		options = append(options, testkit.NewUpstream(t, name))
	}
	return testkit.Start(t, tripSnippet+sites, options...)
}

// startSite is startSites for the directives of one site on $port.
func startSite(t *testing.T, directives string, options ...testkit.Option) *testkit.Caddy {
	t.Helper()
	return startSites(t, siteOf(directives), options...)
}

func siteOf(directives string) string { return ":$port {\n" + directives + "\n}\n" }

// guardedProxy is one proxy of a layout: how to reach it, who answers, and its circuit's ID.
type guardedProxy struct{ target, upstream, circuit string }

// wantIndependent trips the proxies one by one, checking each time that the rest still answer.
func wantIndependent(c *testkit.Caddy, proxies []guardedProxy) {
	var open []string
	for i, proxy := range proxies {
		for _, healthy := range proxies[i:] {
			c.WantBody(healthy.upstream, healthy.target)
		}
		c.Trip(1, proxy.target+"?status=503")
		open = append(open, proxy.circuit)
		c.WantCircuits("state=open", open...)
	}
	c.WantCircuits("", open...)
}

func TestLayoutsOfOneSite(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		site      string
		proxies   []guardedProxy
		unguarded []string
	}{
		"three siblings": {
			site: `import trip web
				reverse_proxy /a/* $a
				reverse_proxy /b/* $b
				reverse_proxy $c`,
			proxies: []guardedProxy{{"/a/", "a", "web|/a/*|"}, {"/", "c", "web|*|"}, {"/b/", "b", "web|/b/*|"}},
		},
		"siblings with one upstream": {
			site: `import trip web
				reverse_proxy /x/* $a
				reverse_proxy /y/* $a`,
			proxies: []guardedProxy{{"/x/", "a", "web|/x/*|"}, {"/y/", "a", "web|/y/*|"}},
		},
		"in and out of handle": {
			site: `handle /a/* {
					reverse_proxy $a
				}
				handle_path /b/* {
					reverse_proxy $b
				}
				reverse_proxy $c
				import trip web`,
			proxies: []guardedProxy{{"/", "c", "web|*|"}, {"/a/", "a", "web|/a/*|"}, {"/b/", "b", "web|/b/*|"}},
		},
		"deeply nested": {
			site: `import trip web
				handle /a/* {
					route {
						handle /a/x/* {
							reverse_proxy $a
						}
						@json path *.json
						reverse_proxy @json $b
						reverse_proxy $c
					}
				}`,
			proxies: []guardedProxy{
				{"/a/x/", "a", "web|/a/* /a/x/*|"}, {"/a/f.json", "b", "web|/a/* *.json|"}, {"/a/", "c", "web|/a/*|"},
			},
		},
		"directive inside handle": {
			site: `handle /a/* {
					import trip web
					reverse_proxy $a
				}
				handle /b/* {
					reverse_proxy $b
				}
				reverse_proxy $c`,
			proxies:   []guardedProxy{{"/a/", "a", "web|/a/*|"}},
			unguarded: []string{"/b/", "/"},
		},
		"directive in a block that falls through": {
			site: `route /a/* {
					import trip web
					reverse_proxy /a/x $a
				}
				reverse_proxy $b`,
			proxies:   []guardedProxy{{"/a/x", "a", "web|/a/* /a/x|"}},
			unguarded: []string{"/a/y"},
		},
		"directive with a matcher": {
			site: `import trip /a/* web
				reverse_proxy $a`,
			proxies:   []guardedProxy{{"/a/", "a", "web|/a/*|"}},
			unguarded: []string{"/"},
		},
		"two matchers over one proxy": {
			site: `import trip /a/* web
				import trip /b/* web
				reverse_proxy $a`,
			proxies:   []guardedProxy{{"/a/", "a", "web|/a/*|"}, {"/b/", "a", "web|/b/*|"}},
			unguarded: []string{"/"},
		},
		"off by matcher": {
			site: `circuit_breaker /health off
				import trip web
				reverse_proxy $a`,
			proxies:   []guardedProxy{{"/", "a", "web|*|"}},
			unguarded: []string{"/health"},
		},
		"on again inside off": {
			site: `circuit_breaker off
				handle /a/* {
					import trip web
					reverse_proxy $a
				}
				reverse_proxy $b`,
			proxies:   []guardedProxy{{"/a/", "a", "web|/a/*|"}},
			unguarded: []string{"/"},
		},
		"path lists and negation": {
			site: `import trip web
				@list path /a/* /b/*
				@rest not path /a/* /b/*
				reverse_proxy @list $a
				reverse_proxy @rest $b`,
			proxies: []guardedProxy{{"/b/", "a", "web|/a/*,/b/*|"}, {"/", "b", "web|not(/a/*,/b/*)|"}},
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := startSite(t, tc.site)
			wantIndependent(c, tc.proxies)
			for _, target := range tc.unguarded {
				c.Admitted(25, target+"?status=503")
			}
		})
	}
}

func TestLayoutsOfSeveralSites(t *testing.T) {
	t.Parallel()
	const hostA, hostB, hostC = "http://a.x.test:$port/", "http://b.x.test:$port/", "http://c.x.test:$port/"
	for name, tc := range map[string]struct {
		sites   string
		proxies []guardedProxy
	}{
		"two hosts on one port": {
			`http://a.x.test:$port {
				import trip
				reverse_proxy $a
			}
			http://b.x.test:$port {
				import trip
				reverse_proxy $a
			}`,
			[]guardedProxy{{hostA, "a", "a.x.test:$port|*|"}, {hostB, "a", "b.x.test:$port|*|"}},
		},
		"one host on two ports": {
			`http://a.x.test:$port {
				import trip
				reverse_proxy $a
			}
			http://a.x.test:$port2 {
				import trip
				reverse_proxy $b
			}`,
			[]guardedProxy{{hostA, "a", "a.x.test:$port|*|"}, {"http://a.x.test:$port2/", "b", "a.x.test:$port2|*|"}},
		},
		"a host beside a catch-all": {
			`http://a.x.test:$port {
				import trip
				reverse_proxy $a
			}
			:$port {
				import trip
				reverse_proxy $b
			}`,
			[]guardedProxy{{hostB, "b", ":$port|*|"}, {hostA, "a", "a.x.test:$port|*|"}},
		},
		"wildcard with host matchers": {
			`http://*.x.test:$port {
				import trip
				@a host a.x.test
				handle @a {
					reverse_proxy $a
				}
				@b host b.x.test
				handle @b {
					reverse_proxy $b
				}
				handle {
					reverse_proxy $c
				}
			}`,
			[]guardedProxy{
				{hostA, "a", "*.x.test:$port|host(a.x.test)|"},
				{hostC, "c", "*.x.test:$port|*|"},
				{hostB, "b", "*.x.test:$port|host(b.x.test)|"},
			},
		},
		"one name with different upstreams": {
			`http://a.x.test:$port {
				import trip web
				reverse_proxy $a
			}
			http://b.x.test:$port2 {
				import trip web
				reverse_proxy $b
			}`,
			[]guardedProxy{{hostA, "a", "web|* -> $a|"}, {"http://b.x.test:$port2/", "b", "web|* -> $b|"}},
		},
		"one name and upstream with different keys": {
			`http://a.x.test:$port {
				import trip web
				reverse_proxy $a
			}
			http://b.x.test:$port {
				import trip web {
					key header X-Tenant
				}
				reverse_proxy $a
			}`,
			[]guardedProxy{{hostB, "a", "web|* -> $a #2|"}, {hostA, "a", "web|* -> $a|"}},
		},
		"named route invoked twice is one proxy": {
			`&(app) {
				reverse_proxy $a
			}
			:$port {
				import trip web
				invoke /a/* app
				invoke /b/* app
				reverse_proxy $b
			}`,
			[]guardedProxy{{"/b/", "a", "web|/a/* | /b/*|"}, {"/", "b", "web|*|"}},
		},
		"named route invoking another": {
			`&(inner) {
				reverse_proxy $a
			}
			&(outer) {
				invoke /a/* inner
				reverse_proxy /b/* $b
			}
			:$port {
				import trip web
				invoke outer
				# The adapter keeps only the named routes that a site mentions.
				invoke /c/* inner
			}`,
			[]guardedProxy{{"/a/", "a", "web|/a/* | /c/*|"}, {"/b/", "b", "web|/b/*|"}},
		},
		"named route under two sites' directives": {
			`&(app) {
				reverse_proxy $a
			}
			http://a.x.test:$port {
				import trip
				invoke app
			}
			http://b.x.test:$port {
				import trip
				invoke app
			}`,
			[]guardedProxy{{hostA, "a", "a.x.test:$port|*|"}, {hostB, "a", "b.x.test:$port|*|"}},
		},
		"directive in a named route of two sites": {
			`&(app) {
				route {
					import trip
					reverse_proxy $a
				}
			}
			http://a.x.test:$port {
				invoke app
			}
			http://b.x.test:$port {
				invoke app
			}`,
			[]guardedProxy{{hostA, "a", "a.x.test:$port|*|"}, {hostB, "a", "b.x.test:$port|*|"}},
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			wantIndependent(startSites(t, tc.sites), tc.proxies)
		})
	}
}

func TestOneSiteWithTwoAddressesHasOneCircuit(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct{ addresses, other, circuit string }{
		"ports":           {":$port, :$port2", "http://a.test:$port2/", ":$port|*|"},
		"hosts":           {"http://a.test:$port, http://b.test:$port", "http://b.test:$port/", "a.test:$port|*|"},
		"hosts and ports": {"http://a.test:$port, http://b.test:$port2", "http://b.test:$port2/", "a.test:$port|*|"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := startSites(t, tc.addresses+` {
				import trip
				reverse_proxy $a
			}`)
			c.Trip(1, "http://a.test:$port"+failing)
			c.WantRefused(tc.other)
			c.WantCircuits("", tc.circuit)
		})
	}
}

func TestNamedRouteIsUnguardedForASiteWithoutTheDirective(t *testing.T) {
	t.Parallel()
	c := startSites(t, `&(app) {
		reverse_proxy $a
	}
	http://a.test:$port {
		import trip
		invoke app
	}
	http://b.test:$port {
		invoke app
	}`)
	c.Admitted(25, failing, "Host: b.test")
	c.Trip(1, failing, "Host: a.test")
	c.WantBody("a", "/", "Host: b.test")
}

func TestRouteLabelHidesWhatAMatcherCompares(t *testing.T) {
	t.Parallel()
	c := startSite(t, `import trip web
		@one header X-Token first-secret
		@two header X-Token second-secret
		reverse_proxy @one $a
		reverse_proxy @two $a`)
	c.Trip(1, failing, "X-Token: first-secret")
	c.WantBody("a", "/", "X-Token: second-secret")
	if shown := fmt.Sprint(c.Circuits(""), c.Logged("circuit_")); strings.Contains(shown, "secret") {
		t.Errorf("the token is shown: %s", shown)
	}
}
