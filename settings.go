package caddybreaker

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net/http"
	"reflect"
	"strings"
	"time"
	"unicode"

	"golang.org/x/net/http/httpguts"

	"github.com/caddybreaker/caddy-breaker/breaker"
	"github.com/caddybreaker/caddy-breaker/internal/attempt"
	"github.com/caddybreaker/caddy-breaker/internal/bulkhead"
	"github.com/caddybreaker/caddy-breaker/internal/circuit"
	"github.com/caddybreaker/caddy-breaker/internal/fallback"
	"github.com/caddybreaker/caddy-breaker/internal/idempotency"
	"github.com/caddybreaker/caddy-breaker/internal/keys"
	"github.com/caddybreaker/caddy-breaker/internal/limiter"
	"github.com/caddybreaker/caddy-breaker/internal/retry"
	"github.com/caddybreaker/caddy-breaker/internal/routes"
	"github.com/caddybreaker/caddy-breaker/internal/stale"
)

const (
	defaultMaxKeys     = 100_000
	defaultRateWindow  = 10 * time.Second
	defaultMinRequests = 20
	defaultMinCooldown = time.Second
	defaultMaxCooldown = 30 * time.Second
	defaultTimeout     = time.Minute
	defaultMaxBody     = 1 << 20
	defaultAttempts    = 4
	defaultBackoffBase = 100 * time.Millisecond
	defaultBackoffCap  = 5 * time.Second
	defaultBudget      = Percent(20)
	defaultQueueWait   = time.Second
	defaultStaleTTL    = time.Hour
	defaultStaleSize   = 64 << 20

	maxAttempts  = 100
	maxMaxBody   = 1 << 30
	minStoreSize = 1 << 10

	// probeMargin lets a probe's own timeout, a failure, come before the end of
	// its hold on the slot, which is no verdict.
	probeMargin = 100 * time.Millisecond
	// patienceShare of the timeout is how long a client must wait before its leaving counts.
	patienceShare = 10
)

// settings are a directive's options, checked and with their defaults, as each
// layer takes them. A layer that is off has nil.
type settings struct {
	circuit      circuit.Settings
	totalTimeout time.Duration
	resend       attempt.Resend
	retry        *retry.Settings
	bulkhead     *bulkhead.Settings
	idempotency  *idempotency.Settings
	store        string // of idempotency; empty for the default
	stale        *stale.Settings
	fallback     *fallback.Settings
}

// resolve is the one check of the options' values, for both config formats.
func (h *Handler) resolve() (*settings, error) {
	if h.Off && !reflect.DeepEqual(*h, Handler{Off: true, Site: h.Site}) {
		return nil, errors.New("off takes no name and no options; remove them, or remove off")
	}
	if strings.ContainsFunc(h.Name, func(r rune) bool { return !unicode.IsPrint(r) || r == unicode.ReplacementChar }) {
		return nil, fmt.Errorf("name: %q is not printable; it takes plain text, such as api", h.Name)
	}

	var c checker
	s := &settings{totalTimeout: c.positive("total_timeout", h.TotalTimeout, 0)}
	s.resend = attempt.Resend{
		Unprocessed:  c.statuses("unprocessed", h.Unprocessed, http.StatusBadRequest, attempt.StatusLimit),
		Deduplicates: h.Retry != nil && h.Retry.IdempotencyKey,
		MaxBody:      c.size("max_body", h.MaxBody, defaultMaxBody, 0, maxMaxBody),
	}
	s.circuit = h.resolveCircuit(&c, &s.resend.Unprocessed)
	if h.Retry != nil {
		s.retry = h.Retry.resolve(&c, s.resend)
	}
	if h.Bulkhead != nil {
		s.bulkhead = h.Bulkhead.resolve(&c, &s.circuit)
	}
	if h.Idempotency != nil {
		s.idempotency, s.store = h.Idempotency.resolve(&c, s), strings.ToLower(h.Idempotency.Store)
	}
	if h.Stale != nil {
		s.stale = h.Stale.resolve(&c, s)
	}
	if len(h.Fallback) > 0 {
		s.fallback = &fallback.Settings{Routes: h.Fallback, Judge: s.circuit.Judge, Enter: enterFallback}
		if routes.MayProxy(h.Fallback) {
			s.fallback.Resend = &s.resend
		}
	}
	return s, c.err
}

// checkPlaceholders fails for one that nothing defines.
func (s *settings) checkPlaceholders(isMapped func(name string) bool) error {
	if err := s.circuit.Key.Check(isMapped); err != nil {
		return fmt.Errorf("key: %w", err)
	}
	if s.idempotency == nil {
		return nil
	}
	if err := s.idempotency.By.Check(isMapped); err != nil {
		return fmt.Errorf("idempotency by: %w", err)
	}
	return nil
}

func (h *Handler) resolveCircuit(c *checker, unprocessed *attempt.Statuses) circuit.Settings {
	s := circuit.Settings{MaxKeys: c.count("max_keys", h.MaxKeys, defaultMaxKeys, math.MaxInt32), Shadow: h.Shadow, Timeout: defaultTimeout}
	var err error
	s.Key, err = keys.Parse(h.Key)
	c.require(err == nil, "key", "%q: %v", h.Key, err)
	if h.Timeout != nil {
		if s.Timeout = 0; !h.Timeout.Off {
			s.Timeout = c.positive("timeout", &h.Timeout.Value, 0)
		}
	}
	longestWait := cmp.Or(s.Timeout, defaultTimeout)

	s.Judge = &attempt.Judge{FailureStatus: outageStatuses(), Slow: c.positive("slow", h.Slow, 0)}
	s.Judge.Patience = cmp.Or(s.Judge.Slow, longestWait/patienceShare)
	if len(h.FailureStatus) > 0 {
		s.Judge.FailureStatus = c.statuses("failure_status", h.FailureStatus, http.StatusOK, http.StatusOK)
	}
	s.Judge.FailureStatus.Add(unprocessed)

	s.Rated = h.FailureRate != nil
	s.Rules = append(h.tripRules(c),
		breaker.WithCooldownRange(h.Cooldown.resolve(c)),
		breaker.WithRamp(c.positive("ramp", h.Ramp, 0)),
		breaker.WithProbeTimeout(max(longestWait, longestWait+probeMargin)), // the sum may overflow
	)
	return s
}

func (h *Handler) tripRules(c *checker) []breaker.Option {
	var rules []breaker.Option
	if h.Threshold != nil {
		rules = append(rules, breaker.WithThreshold(c.count("threshold", h.Threshold, 0, math.MaxInt32)))
	}
	if rate := h.FailureRate; rate != nil {
		c.require(rate.Percent > 0, "failure_rate", "the percent is 0 or missing")
		rules = append(rules, breaker.WithFailureRate(rate.Percent.share(),
			c.positive("failure_rate", rate.Window, defaultRateWindow),
			c.count("failure_rate", rate.MinRequests, defaultMinRequests, math.MaxInt32)))
	}
	if len(rules) == 0 {
		rules = append(rules, breaker.WithAdaptiveThreshold())
	}
	return rules
}

func (cooldown *Cooldown) resolve(c *checker) (shortest, longest time.Duration) {
	if cooldown == nil {
		return defaultMinCooldown, defaultMaxCooldown
	}
	return c.span("cooldown", cooldown.Min, cmp.Or(cooldown.Max, cooldown.Min), defaultMinCooldown, defaultMaxCooldown)
}

func (r *Retry) resolve(c *checker, resend attempt.Resend) *retry.Settings {
	s := &retry.Settings{Attempts: c.count("retry", r.Attempts, defaultAttempts, maxAttempts), Share: defaultBudget.share(), Resend: resend}
	backoff := cmp.Or(r.Backoff, new(Backoff))
	s.Backoff.Base, s.Backoff.Cap = c.span("retry backoff", backoff.Base, backoff.Cap, defaultBackoffBase, defaultBackoffCap)
	if r.Budget != nil {
		if s.Share = r.Budget.Value.share(); r.Budget.Off {
			s.Share = -1
		}
	}
	s.Status = outageStatuses()
	s.Status.Put(http.StatusTooManyRequests)
	if len(r.Status) > 0 {
		s.Status = c.statuses("retry status", r.Status, http.StatusBadRequest, http.StatusInternalServerError)
	}
	return s
}

func (b *Bulkhead) resolve(c *checker, of *circuit.Settings) *bulkhead.Settings {
	policy := limiter.Policy{Auto: b.Limit.Auto, MaxKeys: of.MaxKeys}
	if !policy.Auto {
		policy.Limit = c.count("bulkhead", &b.Limit.N, 0, math.MaxInt32)
	}
	if b.Queue != nil {
		policy.Queue = c.count("bulkhead queue", &b.Queue.Size, 0, math.MaxInt32)
		policy.MaxWait = c.positive("bulkhead queue", b.Queue.MaxWait, defaultQueueWait)
	}
	return &bulkhead.Settings{Policy: policy, Judge: of.Judge, Shadow: of.Shadow}
}

func (i *Idempotency) resolve(c *checker, of *settings) *idempotency.Settings {
	by, err := keys.Parse(i.By)
	c.require(i.By == "" || err == nil && by.Kind == keys.Template, "idempotency by", "%q has no placeholder", i.By)
	c.require(i.Store == "" || isWord(i.Store, storeDisk) || isWord(i.Store, storeRedis), "idempotency store", "%q is unknown", i.Store)
	return &idempotency.Settings{
		TTL: c.positive("idempotency", i.TTL, idempotency.DefaultTTL), Required: i.Required, By: by,
		MaxSize: c.size("idempotency max_size", i.MaxSize, idempotency.DefaultMaxSize, minStoreSize, math.MaxInt64),
		Timeout: of.circuit.Timeout, Resend: of.resend,
	}
}

func (st *Stale) resolve(c *checker, of *settings) *stale.Settings {
	for _, name := range st.IgnoreHeaders {
		c.require(httpguts.ValidHeaderFieldName(name), "stale ignore_headers", "%q is not a header name", name)
	}
	return &stale.Settings{
		TTL: c.positive("stale", st.TTL, defaultStaleTTL), MaxSize: c.size("stale max_size", st.MaxSize, defaultStaleSize, minStoreSize, math.MaxInt64),
		MaxBody: of.resend.MaxBody, IgnoreHeaders: st.IgnoreHeaders, Judge: of.circuit.Judge,
	}
}

// outageStatuses is 5xx but for 501 and 505, which a client gets by asking for
// what the upstream doesn't do.
func outageStatuses() attempt.Statuses {
	var set attempt.Statuses
	for status := http.StatusInternalServerError; status < attempt.StatusLimit; status++ {
		if status != http.StatusNotImplemented && status != http.StatusHTTPVersionNotSupported {
			set.Put(status)
		}
	}
	return set
}
