package rig

import (
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
)

// binDir is the repository's ignored bin directory, seen from bench/.
const binDir = "../bin"

func (r *Rig) caddyBinary() (string, error) {
	if r.Options.Caddy != "" {
		return r.Options.Caddy, nil
	}
	return buildCaddy()
}

// buildCaddy uses xcaddy's flags, and so shares its build cache.
var buildCaddy = sync.OnceValues(func() (string, error) {
	binary, err := filepath.Abs(filepath.Join(binDir, "bench-caddy"))
	if err != nil {
		return "", err
	}
	return binary, prepare("env", "CGO_ENABLED=0", "go", "build", "-C", "..", "-trimpath", "-ldflags=-w -s",
		"-tags=nobadger,nomysql,nopgx", "-o", binary, "bench/caddy/main.go")
})

// HAProxy starts HAProxy on a config, and waits for addrs.
func (r *Rig) HAProxy(config string, addrs ...string) (*Process, error) {
	binary, err := Debian("haproxy")
	if err != nil {
		return nil, err
	}
	return r.Start(Server{Command: []string{binary, "-db", "-f", "haproxy.cfg"}, FileName: "haproxy.cfg", Config: config, Addrs: addrs})
}

// Traefik starts Traefik on a config, which it finds as traefik.yml, and waits for addrs.
// It listens before it has its routes.
func (r *Rig) Traefik(config string, addrs ...string) (*Process, error) {
	binary, err := condaForge("traefik")
	if err != nil {
		return nil, err
	}
	return r.Start(Server{Command: []string{binary, "--configFile=traefik.yml"}, FileName: "traefik.yml", Config: config, Addrs: addrs})
}

// Debian finds a program, or installs the Debian package of that name.
func Debian(name string) (string, error) {
	return findOrInstall(name, "/usr/sbin", "sh", "-c", `apt-get update -qq && apt-get install -qq -y "$0"`, name)
}

// condaForge finds a program, or installs the conda-forge package of that name
// in the user's cache directory.
func condaForge(name string) (string, error) {
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	prefix := filepath.Join(cache, "caddy-breaker-bench", name)
	return findOrInstall(name, filepath.Join(prefix, "bin"), "micromamba", "create", "-q", "-y", "-p", prefix, "-c", "conda-forge", name)
}

func findOrInstall(name, dir string, install ...string) (string, error) {
	find := func() (string, error) {
		if path, err := exec.LookPath(name); err == nil {
			return path, nil
		}
		return exec.LookPath(filepath.Join(dir, name))
	}
	if path, err := find(); err == nil {
		return path, nil
	}
	if err := prepare(install...); err != nil {
		return "", fmt.Errorf("%s is not on PATH and could not be installed: %w", name, err)
	}
	return find()
}

func prepare(command ...string) error {
	log.Print("  ", strings.Join(command, " "))
	if output, err := exec.Command(command[0], command[1:]...).CombinedOutput(); err != nil {
		return fmt.Errorf("%w\n%s", err, output)
	}
	return nil
}
