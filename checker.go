package caddybreaker

import (
	"time"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddybreaker/caddy-breaker/internal/attempt"
)

// checker reads optional values and keeps the first error.
type checker struct{ err error }

func (c *checker) require(ok bool, option, problem string, args ...any) {
	if !ok && c.err == nil {
		c.err = badOption(option, problem, args...)
	}
}

func (c *checker) count(option string, value *int, fallback, most int) int {
	if value == nil {
		return fallback
	}
	c.require(*value >= 1 && *value <= most, option, "%d is out of range", *value)
	return *value
}

func (c *checker) size(option string, value *Size, fallback, least, most Size) int64 {
	if value == nil {
		return int64(fallback)
	}
	c.require(*value >= least && *value <= most, option, "%d bytes is out of range", *value)
	return int64(*value)
}

func (c *checker) duration(option string, value *caddy.Duration, fallback time.Duration) time.Duration {
	if value == nil {
		return fallback
	}
	d := time.Duration(*value)
	c.require(d >= 0, option, "%v is negative", d)
	// In JSON a bare number is nanoseconds, and nobody means 30 of those.
	c.require(d <= 0 || d >= time.Microsecond, option, "%v is too short; a number needs a unit", d)
	return d
}

func (c *checker) positive(option string, value *caddy.Duration, fallback time.Duration) time.Duration {
	d := c.duration(option, value, fallback)
	c.require(value == nil || d != 0, option, "0s is too short")
	return d
}

// span reads two bounds. A default gives way to the bound that is set.
func (c *checker) span(option string, low, high *caddy.Duration, lowFallback, highFallback time.Duration) (lowest, highest time.Duration) {
	highest = c.duration(option, high, highFallback)
	lowest = c.duration(option, low, min(lowFallback, highest))
	c.require(lowest <= highest, option, "%v is above %v", lowest, highest)
	return lowest, highest
}

// statuses takes codes from lowest up, and classes from lowestClass up.
func (c *checker) statuses(option string, list []Status, lowest, lowestClass int) attempt.Statuses {
	var set attempt.Statuses
	for _, status := range list {
		first, last := status.span()
		if first != last {
			c.require(first >= lowestClass && last < attempt.StatusLimit, option, "%dxx is out of range", status)
		}
		c.require(first >= lowest && last < attempt.StatusLimit, option, "%d is out of range", status)
		for code := max(first, 0); code <= last && code < attempt.StatusLimit; code++ {
			set.Put(code)
		}
	}
	return set
}
