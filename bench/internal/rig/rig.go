// Package rig builds, installs, starts and pins what a benchmark measures, and
// stops it afterwards. It needs Linux. Everything listens on loopback.
package rig

import (
	"fmt"
	"net"
	"os"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/caddybreaker/caddy-breaker/bench/internal/wire"
)

// Options are the command line's settings.
type Options struct {
	Rounds  int
	Profile bool
	Caddy   string // a binary to use in place of building one
}

// A Rig owns the processes, listeners and files of one benchmark.
type Rig struct {
	Options
	name     string
	dir      string
	launcher []string // commands that a server is started through; set by Pin and Cap
	cleanups []func()
}

// With runs a benchmark on a fresh rig.
func With(name string, options Options, run func(*Rig) error) error {
	dir, err := os.MkdirTemp("", "caddy-breaker-bench-")
	if err != nil {
		return err
	}
	r := &Rig{Options: options, name: name, dir: dir}
	defer func() {
		for _, cleanup := range slices.Backward(r.cleanups) {
			cleanup()
		}
		_ = os.RemoveAll(dir)
	}()
	return run(r)
}

// Cleanup runs f when the benchmark ends, last in first out.
func (r *Rig) Cleanup(f func()) { r.cleanups = append(r.cleanups, f) }

// Client returns a client whose connections end with the benchmark.
func (r *Rig) Client(addr string, timeout time.Duration) *wire.Client {
	client := &wire.Client{Addr: addr, Timeout: timeout}
	r.Cleanup(client.Close)
	return client
}

// Upstream serves answer until the benchmark ends, and returns its address.
func (r *Rig) Upstream(answer wire.Handler) (string, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return "", err
	}
	r.Cleanup(func() { _ = listener.Close() })
	go wire.Serve(listener, answer)
	return listener.Addr().String(), nil
}

// Ports come from below the kernel's ephemeral range, so that no outgoing
// connection takes one before its server has started.
const firstPort, portCount = 20000, 12000

var nextPort = os.Getpid() * 200

// FreeAddr returns a loopback address for a process to listen on.
func FreeAddr() (addr string, err error) {
	for range portCount {
		nextPort++
		addr = fmt.Sprintf("127.0.0.1:%d", firstPort+nextPort%portCount)
		var listener net.Listener
		if listener, err = net.Listen("tcp", addr); err == nil {
			return addr, listener.Close()
		}
	}
	return "", err
}

// Machine describes the hardware and the toolchain.
func Machine() string {
	model := runtime.GOARCH
	info, _ := os.ReadFile("/proc/cpuinfo") // without it, the architecture will do
	if match := regexp.MustCompile(`model name\s*: (.*)`).FindSubmatch(info); match != nil {
		model = strings.TrimSpace(string(match[1]))
	}
	return fmt.Sprintf("%d cores of %s, %s", runtime.NumCPU(), model, runtime.Version())
}
