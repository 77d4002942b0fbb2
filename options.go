package caddybreaker

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddybreaker/caddy-breaker/internal/keys"
)

// FailureRate opens a circuit when a share of its recent requests have failed.
type FailureRate struct {
	// The share, above 0 and at most 100.
	Percent Percent `json:"percent"`
	// How far back to look. Default: 10s.
	Window *caddy.Duration `json:"window,omitempty"`
	// The fewest requests in the window that can open the circuit. Default: 20.
	MinRequests *int `json:"min_requests,omitempty"`
}

// Cooldown makes each wait a tenth of the outage's age, between two bounds.
type Cooldown struct {
	// The shortest wait. Default: 1s.
	Min *caddy.Duration `json:"min,omitempty"`
	// The longest wait. Default: min if that is set, for a fixed cooldown; else 30s.
	Max *caddy.Duration `json:"max,omitempty"`
}

// Retry sends a request again after a timeout, a connection error or one of
// status. Methods but GET, HEAD, OPTIONS, PUT and DELETE are sent again only if
// the upstream can't have acted on them.
type Retry struct {
	// How many attempts, the first included. Default: 4.
	Attempts *int `json:"attempts,omitempty"`
	// The waits between attempts.
	Backoff *Backoff `json:"backoff,omitempty"`
	// Holds retries to this percentage of recent requests, plus 10 a second, or
	// `off`. Default: 20.
	Budget *OrOff[Percent] `json:"budget,omitempty"`
	// The statuses to retry. Default: 429, and 5xx except 501 and 505.
	Status []Status `json:"status,omitempty"`
	// Says that the upstream runs each Idempotency-Key once, so that any request
	// with one may be sent again.
	IdempotencyKey bool `json:"idempotency_key,omitempty"`
}

// Backoff makes the wait before retry n random, up to min(cap, base·2ⁿ⁻¹).
type Backoff struct {
	// Default: 100ms.
	Base *caddy.Duration `json:"base,omitempty"`
	// Also the longest Retry-After that is waited for. Default: 5s.
	Cap *caddy.Duration `json:"cap,omitempty"`
}

// Bulkhead limits the concurrent requests of each circuit. The rest get a 503.
type Bulkhead struct {
	// A number, or `auto` to find it from latency.
	Limit Limit `json:"limit"`
	// Lets some of the rest wait, first come first served.
	Queue *Queue `json:"queue,omitempty"`
}

// Queue holds the requests that wait for a bulkhead.
type Queue struct {
	// How many may wait.
	Size int `json:"size"`
	// For how long. Default: 1s.
	MaxWait *caddy.Duration `json:"max_wait,omitempty"`
}

// Stale keeps whole 200 answers to GET, for the same caller unless they are public.
type Stale struct {
	// How long a copy serves after the upstream last sent it. Default: 1h.
	TTL *caddy.Duration `json:"ttl,omitempty"`
	// The memory for one route's copies. Default: 64MiB.
	MaxSize *Size `json:"max_size,omitempty"`
	// Request headers that don't tell one caller from another.
	IgnoreHeaders []string `json:"ignore_headers,omitempty"`
}

// Idempotency stores the answer to each Idempotency-Key.
type Idempotency struct {
	// How long a key is remembered. Default: 24h.
	TTL *caddy.Duration `json:"ttl,omitempty"`
	// Answers a POST or PATCH without a key with 400.
	Required bool `json:"required,omitempty"`
	// Text with placeholders that names the caller. Each caller gets keys of its
	// own and a share of max_size.
	By string `json:"by,omitempty"`
	// `disk` or `redis`. Default: redis in a fleet, else disk.
	Store string `json:"store,omitempty"`
	// The space for one breaker's records. Default: 1GiB.
	MaxSize *Size `json:"max_size,omitempty"`
}

// The values of Idempotency.Store.
const (
	storeDisk  = "disk"
	storeRedis = "redis"
)

// takes says what each option takes, for the errors of both config formats.
var takes = map[string]string{
	"key":            keys.Syntax,
	"max_keys":       "a whole number of at least 1",
	"threshold":      "a whole number of at least 1",
	"failure_rate":   "a percent above 0 and at most 100, then optionally a positive window and min_requests of at least 1, such as 50% 10s 20",
	"failure_status": "status codes or classes from 200 to 599, such as 429 5xx",
	"slow":           "a positive duration, such as 2s",
	"cooldown":       "a min duration of 0s or more, then optionally a max that is no shorter, such as 1s 30s",
	"ramp":           "a positive duration, such as 30s",
	"shadow":         "no value",
	"timeout":        "a positive duration, such as 10s, or off",
	"total_timeout":  "a positive duration, such as 30s",
	"max_body":       "a size of at most 1GiB, such as 512KiB",
	"unprocessed":    "status codes from 400 to 599, such as 429 503",

	"retry":                 "optionally a number of attempts from 1 to 100, and a block with backoff, budget, status or idempotency_key",
	"retry backoff":         "a base duration of 0s or more and a cap that is no shorter, such as 100ms 5s",
	"retry budget":          "a percent from 0 to 100, such as 20%, or off",
	"retry status":          "status codes from 400 to 599 or the class 5xx, such as 429 503",
	"retry idempotency_key": "no value",

	"bulkhead":       "a limit of at least 1, or auto, and optionally a block with queue",
	"bulkhead queue": "a size of at least 1, then optionally a positive max_wait, such as 100 1s",

	"stale":                "optionally a positive ttl, such as 1h, and a block with max_size or ignore_headers",
	"stale max_size":       "a size of at least 1KiB, such as 64MiB",
	"stale ignore_headers": "header names, such as X-Request-Start",

	"idempotency":          "optionally a positive ttl, such as 24h, and a block with required, by, store or max_size",
	"idempotency required": "no value",
	"idempotency by":       "text with placeholders that names the caller, such as {http.auth.user.id}",
	"idempotency store":    "disk or redis",
	"idempotency max_size": "a size of at least 1KiB, such as 1GiB",

	"fallback": "a block of handler directives, such as respond or reverse_proxy",
}

// badOption is the error for a wrong value. An option in a block is "block option".
func badOption(option, problem string, args ...any) error {
	return fmt.Errorf("%s: %s; it takes %s", option, fmt.Sprintf(problem, args...), takes[option])
}

// unknownOption lists the options of the block, which is empty for the directive's own.
func unknownOption(block, name string) error {
	var known []string
	for _, option := range slices.Sorted(maps.Keys(takes)) {
		if rest, ok := strings.CutPrefix(option, block); ok && !strings.Contains(rest, " ") {
			known = append(known, rest)
		}
	}
	return fmt.Errorf("unknown %soption %q; the options are %s", block, name, strings.Join(known, ", "))
}

// UnmarshalJSON looks for a bad option one at a time, so that the error can name it.
func (h *Handler) UnmarshalJSON(data []byte) error {
	type plain Handler
	if caddy.StrictUnmarshalJSON(data, (*plain)(h)) == nil {
		return nil
	}
	var options map[string]json.RawMessage
	if err := json.Unmarshal(data, &options); err != nil {
		return err
	}
	for _, name := range slices.Sorted(maps.Keys(options)) {
		single, err := json.Marshal(map[string]json.RawMessage{name: options[name]})
		if err == nil {
			err = caddy.StrictUnmarshalJSON(single, (*plain)(h))
		}
		switch {
		case err == nil:
		case takes[name] != "":
			return badOption(name, "%v", err)
		case strings.Contains(err.Error(), "unknown field"):
			return unknownOption("", name)
		default:
			return fmt.Errorf("%s: %w", name, err)
		}
	}
	return nil
}
