package testkit

import (
	"math/rand/v2"
	"net"
	"strconv"
	"testing"
)

const (
	firstPort = 10000
	portCount = 10000
)

// Port reserves a loopback port until the test ends.
//
// Caddy binds with SO_REUSEPORT, so two instances given one port would share
// its traffic without an error. The port therefore lies below the range that
// the kernel hands out, and a listener portCount higher locks it against
// every other test, in any process.
func Port(t testing.TB) int {
	t.Helper()
	for range 100 {
		port := firstPort + rand.IntN(portCount)
		lock, err := net.Listen("tcp", loopback(port+portCount))
		if err != nil {
			continue
		}
		t.Cleanup(func() { _ = lock.Close() })
		if unused(loopback(port)) {
			return port
		}
	}
	t.Fatal("found no free port")
	return 0
}

func unused(addr string) bool {
	listener, err := net.Listen("tcp", addr)
	return err == nil && listener.Close() == nil
}

func listening(addr string) bool {
	conn, err := net.Dial("tcp", addr)
	return err == nil && conn.Close() == nil
}

func loopback(port int) string { return "127.0.0.1:" + strconv.Itoa(port) }
