package wire

import (
	"bufio"
	"bytes"
	"fmt"
	"net"
	"strconv"
	"sync"
	"time"
)

// A Client sends requests to one address, over as many kept-alive connections
// as it has concurrent callers. It never sends a request twice.
type Client struct {
	Addr    string
	Timeout time.Duration // for a whole exchange; the client then hangs up

	mu   sync.Mutex
	idle []*connection
}

type connection struct {
	conn net.Conn
	reader
}

// Do sends a request made by Request, reads the whole answer and returns its status.
func (c *Client) Do(request []byte) (status int, err error) {
	deadline := time.Now().Add(c.Timeout)
	cn, err := c.take()
	if err != nil {
		return 0, err
	}
	status, err = cn.exchange(request, deadline)
	if err != nil || cn.closing {
		_ = cn.conn.Close()
		return status, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.idle = append(c.idle, cn)
	return status, nil
}

// Expect is Do for a request that must get the wanted status.
func (c *Client) Expect(want int, request []byte) error {
	status, err := c.Do(request)
	if err == nil && status != want {
		line, _, _ := bytes.Cut(request, []byte(" HTTP/"))
		return fmt.Errorf("%s got %d, not %d", line, status, want)
	}
	return err
}

func (c *Client) take() (*connection, error) {
	c.mu.Lock()
	if last := len(c.idle) - 1; last >= 0 {
		defer c.mu.Unlock()
		cn := c.idle[last]
		c.idle = c.idle[:last]
		return cn, nil
	}
	c.mu.Unlock()
	conn, err := net.DialTimeout("tcp", c.Addr, c.Timeout)
	if err != nil {
		return nil, err
	}
	return &connection{conn, reader{Reader: bufio.NewReaderSize(conn, bufferSize)}}, nil
}

func (cn *connection) exchange(request []byte, deadline time.Time) (int, error) {
	if err := cn.conn.SetDeadline(deadline); err != nil {
		return 0, err
	}
	if _, err := cn.conn.Write(request); err != nil {
		return 0, err
	}
	if err := cn.next(); err != nil {
		return 0, err
	}
	return strconv.Atoi(string(cn.word))
}

// Close closes the idle connections.
func (c *Client) Close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, cn := range c.idle {
		_ = cn.conn.Close()
	}
	c.idle = nil
}
