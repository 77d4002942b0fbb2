package main

import (
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/caddybreaker/caddy-breaker/bench/internal/rig"
	"github.com/caddybreaker/caddy-breaker/bench/internal/wire"
)

// A rival is another proxy with its own kind of breaker, which stays open once it trips.
// LISTEN and UPSTREAM in its config are addresses.
type rival struct {
	start  starter
	config string
}

var haproxy = &rival{(*rig.Rig).HAProxy, `
global
	maxconn 4000
listen site
	bind LISTEN
	mode http
	timeout client 60s
	timeout connect 3s
	timeout server 60s
	option forwardfor
	server only UPSTREAM check inter 1h observe layer7 error-limit 5 on-error mark-down
`}

var traefik = &rival{(*rig.Rig).Traefik, `
global: {checkNewVersion: false, sendAnonymousUsage: false}
entryPoints:
  site: {address: "LISTEN"}
providers:
  file: {filename: traefik.yml, watch: false}
http:
  middlewares:
    breaker:
      circuitBreaker: {expression: "ResponseCodeRatio(500, 600, 0, 600) > 0.5", fallbackDuration: 1h}
  routers:
    site: {rule: 'PathPrefix("/")', middlewares: [breaker], service: only}
  services:
    only:
      loadBalancer:
        servers: [{url: "http://UPSTREAM"}]
`}

func (v *rival) launch(r *rig.Rig, upstream string, status int) (process *rig.Process, addr string, err error) {
	if addr, err = rig.FreeAddr(); err != nil {
		return nil, "", err
	}
	process, err = v.start.serving(r, strings.NewReplacer("LISTEN", addr, "UPSTREAM", upstream).Replace(v.config), status, addr)
	return process, addr, err
}

// A starter runs a proxy on a config, and waits for it to listen.
type starter func(r *rig.Rig, config string, addrs ...string) (*rig.Process, error)

// serving also waits until each address answers with status, since Traefik listens before it has its routes.
func (start starter) serving(r *rig.Rig, config string, status int, addrs ...string) (*rig.Process, error) {
	process, err := start(r, config, addrs...)
	if err != nil {
		return nil, err
	}
	deadline := time.Now().Add(patience)
	for _, addr := range addrs {
		client := r.Client(addr, patience)
		ask := func() error { return client.Expect(status, wire.Request(http.MethodGet, "/service-0", 0)) }
		for err := ask(); err != nil; err = ask() {
			if time.Now().After(deadline) {
				return nil, fmt.Errorf("at its start: %w", err)
			}
			time.Sleep(20 * time.Millisecond)
		}
	}
	return process, nil
}
