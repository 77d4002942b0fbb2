package testkit

import (
	"cmp"
	"io"
	"net"
	"os"
	"os/exec"
	"strconv"
	"sync"
	"testing"

	"github.com/redis/go-redis/v9"
)

// Redis is a real server that keeps nothing on disk unless told to. REDIS_SERVER
// names another program to run, such as valkey-server.
type Redis struct {
	Addr string
	// Client is the default user's, without a password.
	Client *redis.Client

	t    testing.TB
	args []string
	cmd  *exec.Cmd
}

// StartRedis runs a server, with further arguments, until the test ends.
func StartRedis(t testing.TB, args ...string) *Redis {
	t.Helper()
	port := Port(t)
	r := &Redis{Addr: loopback(port), t: t}
	r.args = append([]string{"--bind", "127.0.0.1", "--port", strconv.Itoa(port), "--dir", t.TempDir(), "--save", ""}, args...)
	r.Client = redis.NewClient(&redis.Options{Addr: r.Addr, ReadTimeout: Patience})
	t.Cleanup(func() {
		_ = r.Client.Close()
		r.Kill()
	})
	r.Restart()
	return r
}

// URL is the value for the redis option.
func (r *Redis) URL() string { return "redis://" + r.Addr }

// Restart kills the server if it runs, and starts it on the same port and directory.
func (r *Redis) Restart() {
	r.t.Helper()
	r.Kill()
	cmd := exec.Command(cmp.Or(os.Getenv("REDIS_SERVER"), "redis-server"), r.args...)
	dieWithParent(cmd)
	if err := cmd.Start(); err != nil {
		r.t.Fatalf("%v; scripts/test installs it", err)
	}
	r.cmd = cmd
	Eventually(r.t, "Redis to start", func() bool {
		// The first check spares the client's log a line for each try.
		return listening(r.Addr) && r.Client.Ping(r.t.Context()).Err() == nil
	})
}

// Kill ends the server as kill -9 does.
func (r *Redis) Kill() {
	if r.cmd != nil {
		_ = r.cmd.Process.Kill()
		_ = r.cmd.Wait() // it says "killed"
		r.cmd = nil
	}
}

// PID is the running server's process ID.
func (r *Redis) PID() int { return r.cmd.Process.Pid }

// Do runs a command that has to work.
func (r *Redis) Do(args ...any) *redis.Cmd {
	r.t.Helper()
	cmd := r.Client.Do(r.t.Context(), args...)
	must(r.t, cmd.Err())
	return cmd
}

// Freeze stops a process that the test has started, until thaw is called.
func Freeze(t testing.TB, pid int) (thaw func()) {
	t.Helper()
	signal := func(name string) {
		must(t, exec.Command("sh", "-c", "kill -"+name+" "+strconv.Itoa(pid)).Run())
	}
	signal("STOP")
	return func() { signal("CONT") }
}

// A Relay is a network path to a server that can be cut.
type Relay struct {
	Addr string
	// cut is locked while nothing gets through.
	cut   sync.RWMutex
	isCut bool
}

// NewRelay forwards connections to a loopback address until the test ends.
func NewRelay(t testing.TB, to string) *Relay {
	t.Helper()
	r := &Relay{Addr: loopback(Port(t))}
	listener, err := net.Listen("tcp", r.Addr)
	must(t, err)
	t.Cleanup(func() {
		_ = listener.Close()
		r.Mend()
	})
	go func() {
		for {
			near, err := listener.Accept()
			if err != nil {
				return
			}
			far, err := net.Dial("tcp", to)
			if err != nil {
				_ = near.Close()
				continue
			}
			go r.forward(near, far)
			go r.forward(far, near)
		}
	}()
	return r
}

// Cut holds back every byte, in both directions, as a partition does.
func (r *Relay) Cut() {
	r.cut.Lock()
	r.isCut = true
}

// Mend delivers what was held back, late.
func (r *Relay) Mend() {
	if r.isCut {
		r.isCut = false
		r.cut.Unlock()
	}
}

func (r *Relay) forward(from, to net.Conn) {
	_, _ = io.Copy(relayWriter{r, to}, from)
	_ = to.Close()
}

type relayWriter struct {
	relay *Relay
	to    net.Conn
}

func (w relayWriter) Write(p []byte) (int, error) {
	w.relay.cut.RLock()
	w.relay.cut.RUnlock() //nolint:staticcheck // only waits for the mend
	return w.to.Write(p)
}
