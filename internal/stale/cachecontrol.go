package stale

import (
	"math"
	"strconv"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"
)

const (
	// unset stands for a directive that is absent.
	unset time.Duration = -1
	// longest is the longest age or lifetime (RFC 9111, 1.2.2).
	longest = math.MaxInt32 * time.Second
)

// cacheControl holds the directives that matter to a cache used only in outages.
type cacheControl struct {
	public, noStore               bool
	noReuse                       bool // not by a shared cache, or not without asking the upstream
	maxAge, sMaxAge, staleIfError time.Duration
}

func parseCacheControl(lines []string) cacheControl {
	c := cacheControl{maxAge: unset, sMaxAge: unset, staleIfError: unset}
	for _, line := range lines {
		for line != "" {
			name, value, rest, ok := cutDirective(line)
			if !ok {
				c.salvage(line)
				break
			}
			c.add(name, value)
			line = rest
		}
	}
	return c
}

func (c *cacheControl) add(name, value string) {
	switch strings.ToLower(name) {
	case "public":
		c.public = true
	case "no-store":
		c.noStore = true
	case "private", "no-cache", "must-revalidate", "proxy-revalidate":
		c.noReuse = true
	case "max-age":
		c.maxAge = stricter(c.maxAge, value)
	case "s-maxage":
		c.sMaxAge = stricter(c.sMaxAge, value)
	case "stale-if-error":
		c.staleIfError = stricter(c.staleIfError, value)
	}
}

// salvage reads what is left of a line that breaks the grammar, as "max-age=0; no-store"
// does. Any of its words may forbid a copy, and none can make one public.
func (c *cacheControl) salvage(rest string) {
	public := c.public
	for word := range strings.FieldsFuncSeq(rest, func(r rune) bool { return r != '=' && !httpguts.IsTokenRune(r) }) {
		name, value, _ := strings.Cut(word, "=")
		c.add(name, value)
	}
	c.public = public
}

// cutDirective cuts token [ "=" ( token / quoted-string ) ] and its comma from line.
func cutDirective(line string) (name, value, rest string, ok bool) {
	name, rest = cutToken(strings.TrimLeft(line, " \t"))
	if argument, has := strings.CutPrefix(rest, "="); has {
		value, rest = cutArgument(argument)
	}
	rest, ok = strings.CutPrefix(strings.TrimLeft(rest, " \t"), ",")
	return name, value, rest, ok || rest == ""
}

// cutArgument cuts nothing from a quote that never closes.
func cutArgument(s string) (argument, rest string) {
	for i := 1; i < len(s) && s[0] == '"'; i++ {
		switch s[i] {
		case '\\':
			i++
		case '"':
			return s[1:i], s[i+1:]
		}
	}
	return cutToken(s)
}

func cutToken(s string) (token, rest string) {
	rest = strings.TrimLeftFunc(s, httpguts.IsTokenRune)
	return s[:len(s)-len(rest)], rest
}

func stricter(earlier time.Duration, value string) time.Duration {
	if earlier == unset {
		return seconds(value)
	}
	return min(earlier, seconds(value))
}

// seconds parses delta-seconds. Nonsense is zero, and an overflow the most that fits.
func seconds(value string) time.Duration {
	if value == "" || strings.Trim(value, "0123456789") != "" {
		return 0
	}
	n, _ := strconv.ParseUint(value, 10, 31)
	return time.Duration(n) * time.Second
}
