package testkit

import (
	"regexp"
	"strconv"
	"strings"
)

// An Option adjusts a Caddy before it starts. An *Upstream is one too.
type Option interface{ apply(*Caddy) }

type optionFunc func(*Caddy)

func (f optionFunc) apply(c *Caddy) { f(c) }

// Var makes $name stand for value in configs and request targets.
func Var(name, value string) Option {
	return optionFunc(func(c *Caddy) { c.vars[name] = value })
}

// Global adds lines to the global options of every Caddyfile.
func Global(lines string) Option {
	return optionFunc(func(c *Caddy) { c.global += lines + "\n" })
}

// Env adds NAME=value pairs to Caddy's environment.
func Env(pairs ...string) Option {
	return optionFunc(func(c *Caddy) { c.env = append(c.env, pairs...) })
}

var variable = regexp.MustCompile(`\$\w+`)

// Expand replaces the variables in text: each upstream's name, each Var, and
// any name that starts with "port", which gets a free port on first use.
func (c *Caddy) Expand(text string) string {
	if !strings.Contains(text, "$") { // as in most requests
		return text
	}
	c.varsMu.Lock()
	defer c.varsMu.Unlock()
	return variable.ReplaceAllStringFunc(text, func(match string) string {
		name := match[1:]
		if _, ok := c.vars[name]; !ok && strings.HasPrefix(name, "port") {
			c.vars[name] = strconv.Itoa(Port(c.t))
		}
		if value, ok := c.vars[name]; ok {
			return value
		}
		return match
	})
}

// confined keeps a Caddyfile away from the network and the trust store.
const confined = `
default_bind 127.0.0.1
auto_https disable_redirects
local_certs
skip_install_trust
`

// render returns the whole config and its format. A Caddyfile comes without
// global options, so a leading brace can only be JSON.
func (c *Caddy) render(config string) (text, format string) {
	if strings.HasPrefix(strings.TrimSpace(config), "{") {
		return c.Expand(config), "json"
	}
	return c.Expand("{" + confined + c.global + "}\n" + config), "caddyfile"
}
