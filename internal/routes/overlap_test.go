package routes

import (
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// A wrong "apart" would leave a proxy unguarded, so it is held against Caddy's own matcher.
func TestPathsApartOnlyWhenNoPathMatchesBoth(t *testing.T) {
	patterns := []string{"*", "/", "/*", "/a", "/a*", "/a/", "/a/*", "/ab", "/ab/*", "/a/b", "/a/*/c", "/a?", "/[ab]", "*.php", "*/a/*", "/%61", "/a//b", "/b/*"}
	paths := []string{"/", "/a", "/A", "/a/", "/ab", "/ab/", "/a/b", "/a//b", "/a/b/c", "/a/x.php", "/b", "/b/a/", "/b/x.php", "/%61", "/a/../b/"}
	matches := func(pattern, path string) bool {
		r := httptest.NewRequestWithContext(t.Context(), http.MethodGet, path, nil)
		caddyhttp.NewTestReplacer(r)
		return caddyhttp.MatchPath{pattern}.Match(r)
	}
	for _, a := range patterns {
		for _, b := range patterns {
			for _, path := range paths {
				if pathsApart(newPathPattern(a), newPathPattern(b)) && matches(a, path) && matches(b, path) {
					t.Errorf("%s matches both %s and %s", path, a, b)
				}
			}
		}
	}
	for _, pair := range [][2]string{{"/a/*", "/b/*"}, {"/a", "/ab"}, {"/a", "/a/*"}, {"/a/*", "/ab/*"}} {
		if !pathsApart(newPathPattern(pair[0]), newPathPattern(pair[1])) {
			t.Errorf("%v are not seen to be apart", pair)
		}
	}
}
