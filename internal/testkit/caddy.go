package testkit

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
)

// Caddy is one Caddy instance with its own admin address and directories.
type Caddy struct {
	// AdminAddr is the admin endpoint's host and port.
	AdminAddr string
	// Dir is the working directory. It holds the data and config directories.
	Dir string
	// Client sends every request to loopback, whatever the URL's host. It
	// accepts any certificate and follows no redirect.
	Client *http.Client

	t      testing.TB
	binary string
	env    []string
	global string
	config string // the last that loaded, before rendering

	varsMu sync.Mutex
	vars   map[string]string

	process *os.Process
	exited  chan struct{}
	logPath string
}

// Start runs Caddy until the test ends. The config is JSON, or a Caddyfile
// without global options (see Global); either may hold variables (see Expand).
// A data race or a panic in Caddy fails the test.
func Start(t testing.TB, config string, options ...Option) *Caddy {
	t.Helper()
	self, err := os.Executable()
	must(t, err)
	c := &Caddy{
		AdminAddr: loopback(Port(t)),
		Dir:       t.TempDir(),
		Client:    newClient(),
		t:         t,
		binary:    self,
		config:    config,
		vars:      map[string]string{},
	}
	for _, option := range options {
		option.apply(c)
	}
	c.render(config) // reserves the ports now, so that they are freed after Caddy ends
	t.Cleanup(func() {
		c.Kill()
		if t.Failed() {
			t.Logf("the end of Caddy's log:\n%s", c.logTail())
		}
	})
	c.Restart()
	return c
}

// Restart kills Caddy if it runs, and starts it with the last config that
// loaded, the same ports and directories, and an empty log.
func (c *Caddy) Restart() {
	c.t.Helper()
	c.Kill()
	text, format := c.render(c.config)
	path := filepath.Join(c.Dir, "config."+format)
	must(c.t, os.WriteFile(path, []byte(text), 0o600))
	log, err := os.CreateTemp(c.Dir, "*.log")
	must(c.t, err)
	c.logPath = log.Name()

	cmd := c.Command(context.Background(), "run", "--config", path)
	cmd.Stdout, cmd.Stderr = log, log
	must(c.t, errors.Join(cmd.Start(), log.Close()))
	exited := make(chan struct{})
	c.process, c.exited = cmd.Process, exited
	go func() {
		_ = cmd.Wait() // the log says why
		close(exited)
	}()

	Eventually(c.t, "Caddy to start", func() bool {
		select {
		case <-exited:
			c.t.Fatalf("Caddy did not start with this config:\n%s", text)
		default:
		}
		if !listening(c.AdminAddr) {
			return false
		}
		// Reading the config blocks while it loads, and gives null if that fails.
		resp, err := c.Try(c.adminRequest(http.MethodGet, "/config/", ""))
		return err == nil && resp.Status == http.StatusOK && resp.Body != "null\n"
	})
}

// Kill ends Caddy as kill -9 does.
func (c *Caddy) Kill() {
	c.t.Helper()
	if c.process == nil {
		return
	}
	_ = c.process.Kill() // it may have exited already
	<-c.exited
	c.process = nil
	c.Client.CloseIdleConnections()
	c.reportCrash()
}

// PID is the running process's ID.
func (c *Caddy) PID() int { return c.process.Pid }

// Reload loads a config, even an unchanged one, and returns Caddy's objection.
func (c *Caddy) Reload(config string) error {
	c.t.Helper()
	text, format := c.render(config)
	req := c.adminRequest(http.MethodPost, "/load", text)
	req.Header.Set("Content-Type", "application/"+format)
	req.Header.Set("Cache-Control", "must-revalidate")
	resp := c.Do(req)

	// The old listeners close in the background, and drop what they accept meanwhile.
	Eventually(c.t, "the old admin endpoint to stop", func() bool {
		log := c.Output()
		return strings.Count(log, "stopped previous server") >= strings.Count(log, "admin endpoint started")-1
	})
	Eventually(c.t, "the old servers to stop listening", c.oldServersAreDeaf)
	c.Client.CloseIdleConnections()
	if resp.Status != http.StatusOK {
		return fmt.Errorf("reload: %s", resp)
	}
	c.config = config
	return nil
}

// oldServersAreDeaf reads Caddy's stacks, as nothing else tells: a server that has
// closed its listeners is gone, or in Shutdown's select, waiting for its requests.
func (c *Caddy) oldServersAreDeaf() bool {
	resp, err := c.Try(c.adminRequest(http.MethodGet, "/debug/pprof/goroutine?debug=2", ""))
	return err == nil && !slices.ContainsFunc(strings.Split(resp.Body, "\n\n"), func(stack string) bool {
		return strings.Contains(stack, "caddyhttp.(*App).stop.func") && strings.Contains(stack, " [runn") ||
			strings.Contains(stack, "net/http.(*Server).Shutdown(") && !strings.Contains(stack, " [select")
	})
}

// MustReload is Reload for a config that has to load.
func (c *Caddy) MustReload(config string) {
	c.t.Helper()
	must(c.t, c.Reload(config))
}

// Command prepares "caddy args..." with this instance's admin address,
// directories and environment.
func (c *Caddy) Command(ctx context.Context, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, c.binary, args...)
	cmd.Dir = c.Dir
	cmd.Env = append(os.Environ(),
		childEnv+"=1",
		"CADDY_ADMIN="+c.AdminAddr,
		"XDG_DATA_HOME="+filepath.Join(c.Dir, "data"),
		"XDG_CONFIG_HOME="+filepath.Join(c.Dir, "config"),
		"GORACE=atexit_sleep_ms=0",
	)
	cmd.Env = append(cmd.Env, c.env...)
	dieWithParent(cmd)
	return cmd
}

// Run runs "caddy args..." to its end and returns all that it printed.
func (c *Caddy) Run(args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(c.t.Context(), Patience)
	defer cancel()
	out, err := c.Command(ctx, args...).CombinedOutput()
	return string(out), err
}
