package rig

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// A Process is a running server.
type Process struct{ pid int }

// A Server is a command, run in a new directory that holds its config file.
type Server struct {
	Command          []string
	FileName, Config string
	Addrs            []string // where it will listen
}

// Start runs a server until the benchmark ends, and waits for it to listen.
func (r *Rig) Start(s Server) (*Process, error) {
	home, err := os.MkdirTemp(r.dir, "")
	if err != nil {
		return nil, err
	}
	if err := os.WriteFile(filepath.Join(home, s.FileName), []byte(s.Config), 0o600); err != nil {
		return nil, err
	}
	logPath := filepath.Join(home, "log")
	output, err := os.Create(logPath)
	if err != nil {
		return nil, err
	}
	defer output.Close()
	command := slices.Concat(r.launcher, s.Command)
	cmd := exec.Command(command[0], command[1:]...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = home, output, output
	cmd.Env = append(os.Environ(), "XDG_DATA_HOME="+home, "XDG_CONFIG_HOME="+home)
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	exited := make(chan struct{})
	go func() {
		_ = cmd.Wait()
		close(exited)
	}()
	r.Cleanup(func() {
		_ = cmd.Process.Kill()
		<-exited
	})
	for _, addr := range s.Addrs {
		if err := awaitListener(addr, exited); err != nil {
			said, _ := os.ReadFile(logPath)
			return nil, fmt.Errorf("%s did not start: %w\n%s", filepath.Base(s.Command[0]), err, said)
		}
	}
	return &Process{cmd.Process.Pid}, nil
}

func awaitListener(addr string, exited <-chan struct{}) error {
	deadline := time.After(30 * time.Second)
	for {
		conn, err := net.Dial("tcp", addr)
		if err == nil {
			return conn.Close()
		}
		select {
		case <-exited:
			return errors.New("it exited")
		case <-deadline:
			return err
		case <-time.After(10 * time.Millisecond):
		}
	}
}

// CPUTime is the processor time that the process has used, in user and kernel mode.
func (p *Process) CPUTime() (time.Duration, error) {
	var used unix.Timespec
	clock := int32(^p.pid<<3 | 2) // what clock_getcpuclockid(3) computes
	err := unix.ClockGettime(clock, &used)
	return time.Duration(used.Nano()), err
}
