// Package dashboard serves one page that shows and changes a Caddy's circuits.
// Caddy's admin endpoint turns browsers away, so the page asks this server,
// which asks Caddy.
package dashboard

import (
	"context"
	"crypto/rand"
	"embed"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"time"

	"github.com/caddybreaker/caddy-breaker/internal/api/client"
)

//go:embed page
var embedded embed.FS

const maxActionBody = 64 << 10

// A Server is a dashboard that is listening.
type Server struct {
	listener *net.TCPListener
	token    string
	caddy    *client.Client
}

// Listen takes a loopback host and a port.
func Listen(address string, caddy *client.Client) (*Server, error) {
	host, _, err := net.SplitHostPort(address)
	if err != nil || !isLoopback(host) {
		return nil, fmt.Errorf("can't listen on %q: the dashboard takes a loopback address, such as 127.0.0.1:2020. From another machine, use an SSH tunnel", address)
	}
	resolved, err := net.ResolveTCPAddr("tcp", address)
	if err != nil {
		return nil, err
	}
	listener, err := net.ListenTCP("tcp", resolved)
	if err != nil {
		return nil, err
	}
	return &Server{listener, rand.Text(), caddy}, nil
}

// Addr is where the server listens.
func (s *Server) Addr() *net.TCPAddr {
	addr, _ := s.listener.Addr().(*net.TCPAddr)
	return addr
}

// Link opens the page. The token is in the fragment, which no request carries;
// a cookie would go to every other port of the host.
func (s *Server) Link() string { return fmt.Sprintf("http://%s/#%s", s.Addr(), s.token) }

// Serve runs until ctx ends.
func (s *Server) Serve(ctx context.Context) error {
	page, err := fs.Sub(embedded, "page")
	if err != nil {
		return err
	}
	watch := newWatch(ctx, s.caddy)
	mux := http.NewServeMux()
	mux.Handle("GET /", http.FileServerFS(page))
	mux.Handle("GET /api/view", requireToken(s.token, watch.serveView))
	for _, action := range []string{"reset", "open", "close"} {
		mux.Handle("POST /api/"+action, requireToken(s.token, watch.serveAction(action)))
	}

	server := &http.Server{Handler: guard(mux), ReadTimeout: 10 * time.Second, IdleTimeout: time.Minute}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	if err := server.Serve(s.listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

// serveView answers 204 to a page that has the latest view.
func (w *watch) serveView(out http.ResponseWriter, r *http.Request) {
	if latest := w.look(); r.URL.Query().Get("seen") == latest.Version {
		out.WriteHeader(http.StatusNoContent)
	} else {
		writeJSON(out, http.StatusOK, latest)
	}
}

// serveAction passes the body on as it is, for Caddy to check.
func (w *watch) serveAction(action string) http.HandlerFunc {
	return func(out http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(http.MaxBytesReader(out, r.Body, maxActionBody))
		if err != nil {
			writeError(out, http.StatusBadRequest, err.Error())
			return
		}
		answer, err := client.Post[json.RawMessage](r.Context(), w.caddy, action, json.RawMessage(body))
		w.expire()
		if err != nil {
			writeError(out, http.StatusBadGateway, err.Error())
			return
		}
		writeJSON(out, http.StatusOK, answer)
	}
}

func writeError(w http.ResponseWriter, status int, message string) {
	writeJSON(w, status, map[string]string{"error": message})
}

func writeJSON[T any](w http.ResponseWriter, status int, value T) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(value) // the page has gone
}
