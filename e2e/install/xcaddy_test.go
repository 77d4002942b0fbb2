package install_test

import (
	"bytes"
	"debug/buildinfo"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"golang.org/x/mod/module"
	"golang.org/x/mod/zip"
)

const modulePath = "github.com/caddybreaker/caddy-breaker"

func TestBuildFromPath(t *testing.T) {
	t.Parallel()
	sh := newBuilder(t)

	sh.run(recipe(t, "From a local path"))

	checkBuild(sh, "v0.0.0")
}

func TestBuildFromGitURL(t *testing.T) {
	t.Parallel()
	sh := newBuilder(t)
	sh.env = append(sh.env, "GIT_CONFIG_GLOBAL="+os.DevNull, "GIT_ALLOW_PROTOCOL=file")
	// The same tree is then the same version, which Go has compiled already.
	sh.env = append(sh.env, "GIT_AUTHOR_DATE=2020-01-01T00:00:00Z", "GIT_COMMITTER_DATE=2020-01-01T00:00:00Z")
	commit := sh.run(`cd caddy-breaker
		git init -q -b main
		git add .
		git -c user.name=test -c user.email=test@example.com commit -q -m test
		git rev-parse --short=12 HEAD`)

	url := "file://" + filepath.Join(sh.dir, "caddy-breaker")
	sh.run(strings.Replace(recipe(t, "From a git URL"), "https://git.example.com/caddy-breaker.git", url, 1))

	checkBuild(sh, commit)
}

// A zip leaves out nested modules and rejects some file names, so it can fail where a path works.
func TestBuildFromModuleZip(t *testing.T) {
	t.Parallel()
	const version = "v0.1.0"
	sh := newBuilder(t)
	source := filepath.Join(sh.dir, "caddy-breaker")
	var archive bytes.Buffer
	must(t, zip.CreateFromDir(&archive, module.Version{Path: modulePath, Version: version}, source))
	goMod, err := os.ReadFile(filepath.Join(source, "go.mod"))
	must(t, err)
	for name, data := range map[string][]byte{
		"list":            []byte(version + "\n"),
		version + ".info": fmt.Appendf(nil, `{"Version":%q}`, version),
		version + ".mod":  goMod,
		version + ".zip":  archive.Bytes(),
	} {
		sh.write(filepath.Join("proxy", modulePath, "@v", name), data, 0o644)
	}

	sh.run(recipe(t, "From a module zip"))

	checkBuild(sh, version)
}

func recipe(t *testing.T, heading string) string {
	t.Helper()
	return codeBlocks(t, "xcaddy.md", heading, "sh")[0]
}

// newBuilder returns a shell that has xcaddy, beside a checkout in ./caddy-breaker.
func newBuilder(t *testing.T) *shell {
	t.Helper()
	sh := newShell(t)
	sh.checkout("caddy-breaker")
	bin := t.TempDir()
	sh.env = append(sh.env, "GOBIN="+bin, "PATH="+bin+":"+os.Getenv("PATH"))
	sh.run(recipe(t, "Install xcaddy"))

	// The versions made up here must neither stay in the user's module cache nor
	// come from it, but unpacking Caddy's dependencies again would take minutes.
	cache := t.TempDir()
	linkAllBut(t, sh.run("go env GOMODCACHE"), cache, []string{
		filepath.Dir(modulePath), "cache/download/" + filepath.Dir(modulePath), "cache/vcs",
	})
	sh.env = append(sh.env, "GOMODCACHE="+cache, "GOFLAGS=-modcacherw "+sh.run("go env GOFLAGS"))
	return sh
}

// linkAllBut makes dst show all of src, by symbolic links, except the given paths in src.
func linkAllBut(t *testing.T, src, dst string, except []string) {
	t.Helper()
	entries, err := os.ReadDir(src)
	must(t, err)
	must(t, os.MkdirAll(dst, 0o755))
	for _, entry := range entries {
		name := entry.Name()
		var inside []string
		for _, path := range except {
			if rest, ok := strings.CutPrefix(path, name+"/"); ok {
				inside = append(inside, rest)
			}
		}
		if len(inside) > 0 {
			linkAllBut(t, filepath.Join(src, name), filepath.Join(dst, name), inside)
		} else if !slices.Contains(except, name) {
			must(t, os.Symlink(filepath.Join(src, name), filepath.Join(dst, name)))
		}
	}
}

// checkBuild checks that ./caddy holds the module at a version with this suffix, and that it trips a circuit.
func checkBuild(sh *shell, version string) {
	t := sh.t
	t.Helper()
	info, err := buildinfo.ReadFile(filepath.Join(sh.dir, "caddy"))
	must(t, err)
	versions := map[string]string{}
	for _, dep := range info.Deps {
		versions[dep.Path] = dep.Version
	}
	if got := versions[modulePath]; !strings.HasSuffix(got, version) {
		t.Errorf("built the module at %q, want %s", got, version)
	}
	const caddyPath = "github.com/caddyserver/caddy/v2"
	if got, want := versions[caddyPath], sh.run("go -C caddy-breaker list -m -f {{.Version}} "+caddyPath); got != want {
		t.Errorf("xcaddy.md builds Caddy %s, but go.mod has %s", got, want)
	}
	if got := sh.run(recipe(t, "Check the binary")); !strings.Contains(got, "http.handlers.circuit_breaker") {
		t.Errorf("the handler is not among the modules:\n%s", got)
	}

	var hits atomic.Int32
	upstream := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		hits.Add(1)
		w.WriteHeader(http.StatusBadGateway)
	}))
	defer upstream.Close()
	sh.write("Caddyfile", fmt.Appendf(nil, `{
		admin off
	}
	http:// {
		bind unix/caddy.sock
		circuit_breaker {
			cooldown 1h
		}
		reverse_proxy %s
	}`, upstream.URL), 0o644)
	sh.serve("./caddy run")

	got := sh.run(`for _ in {1..7}; do curl -s -o /dev/null -w '%{http_code} ' --unix-socket caddy.sock http://localhost/; done`)
	if want := "502 502 502 502 502 503 503"; got != want || hits.Load() != 5 {
		t.Errorf("got %s with %d upstream hits, want %s with 5", got, hits.Load(), want)
	}
}
