// Package link is the connection to Redis that the parts of a fleet share.
package link

import (
	"cmp"
	"context"
	"crypto/rand"
	_ "embed"
	"errors"
	"fmt"
	"net/url"
	"os"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/maintnotifications"
	"go.uber.org/zap"

	"github.com/caddybreaker/caddy-breaker/internal/wait"
)

const (
	// Timeout bounds every call. A Redis that is slower counts as down.
	Timeout = time.Second
	// RetryEvery is the pause between attempts to reach Redis.
	RetryEvery = 250 * time.Millisecond
	// A subscription is pinged this often, and made anew after twice as long in silence.
	pingEvery = 3 * time.Second
	// format is in every name. A release that can't read this one's data takes another.
	format = "v1"
)

// errBadURL never quotes the URL, which may hold a password.
var errBadURL = errors.New("the URL is not valid; it takes redis://[[user]:password@]host[:port][/db], " +
	"or rediss:// for TLS, with special characters in the password percent-encoded")

// ErrRejected marks an error that Redis itself answered with.
var ErrRejected = errors.New("redis answered")

// A Link is one instance's access to one fleet's part of a Redis.
type Link struct {
	// Instance names this process to the others.
	Instance string

	logger           atomic.Pointer[zap.Logger]
	client           *redis.Client
	prefix, password string
}

// New checks the URL. It connects to nothing: each call does, as needed.
func New(rawURL, prefix string) (*Link, error) {
	// What follows ? or # is the rest of a password, whose start would be logged as the
	// address, or an option of go-redis, which panics on some values.
	u, err := url.Parse(rawURL)
	if err != nil || u.Scheme != "redis" && u.Scheme != "rediss" || u.Hostname() == "" || strings.ContainsAny(rawURL, "?#") {
		return nil, errBadURL
	}
	options, err := redis.ParseURL(rawURL)
	if err != nil || options.DB < 0 {
		return nil, errBadURL
	}
	options.Protocol, options.DisableIdentity = 2, true
	options.MaintNotificationsConfig = &maintnotifications.Config{Mode: maintnotifications.ModeDisabled}
	options.ContextTimeoutEnabled, options.DialTimeout, options.DialerRetries = true, Timeout, 1
	options.MaxRetries = 1 // for a pooled connection that has died; every script is safe to repeat

	host, _ := os.Hostname() // only for people
	return &Link{
		Instance: host + "/" + strings.ToLower(rand.Text()[:8]),
		client:   redis.NewClient(options), prefix: prefix + ":" + format + ":", password: options.Password,
	}, nil
}

// Key returns the full name of a key.
func (l *Link) Key(name string) string { return l.prefix + name }

// Channel returns the full name of a channel. Redis's channels ignore the database, so the name has it.
func (l *Link) Channel(name string) string {
	return l.prefix + name + ":" + strconv.Itoa(l.client.Options().DB)
}

//go:embed prelude.lua
var prelude string

// NewScript returns a script that may use what prelude.lua defines.
func NewScript(source string) *redis.Script { return redis.NewScript(prelude + source) }

// Run runs a script that returns a list of strings.
func (l *Link) Run(ctx context.Context, script *redis.Script, keys []string, args ...any) ([]string, error) {
	ctx, cancel := context.WithTimeout(ctx, Timeout)
	defer cancel()
	reply, err := script.Run(ctx, l.client, keys, args...).StringSlice()
	if _, rejected := errors.AsType[redis.Error](err); rejected {
		return nil, fmt.Errorf("%w: %s", ErrRejected, l.redact(err.Error()))
	} else if err != nil {
		return nil, fmt.Errorf("no answer from redis: %s", l.redact(err.Error()))
	}
	return reply, nil
}

// redact is for servers that quote the command which they reject.
func (l *Link) redact(text string) string {
	if l.password == "" {
		return text
	}
	return strings.ReplaceAll(text, l.password, "***")
}

// Listen passes on a channel's messages until ctx ends. It calls subscribed
// whenever it has connected: messages from before then are lost.
//
// go-redis subscribes again only on a new connection, and takes one only after a read
// has failed. So a subscription that Redis has rejected, or that a proxy has lost
// without closing it, is left to run into a deadline, which pings keep from a working one.
func (l *Link) Listen(ctx context.Context, channel string, subscribed func(), receive func(string)) {
	subscription := l.client.Subscribe(ctx, l.Channel(channel))
	context.AfterFunc(ctx, func() { _ = subscription.Close() })
	var accepted atomic.Bool
	go func() {
		for wait.For(ctx, pingEvery) {
			if accepted.Load() {
				_ = subscription.Ping(ctx) // the read tells
			}
		}
	}()
	complained := false
	for ctx.Err() == nil {
		waiting, cancel := context.WithTimeout(ctx, 2*pingEvery)
		message, err := subscription.Receive(waiting)
		cancel()
		switch message := message.(type) {
		case *redis.Subscription:
			accepted.Store(true)
			subscribed()
		case *redis.Message:
			receive(message.Payload)
		}
		if redis.IsPermissionError(err) && !complained {
			complained = true
			l.Logger().Warn("redis denies a subscription", zap.String("channel", l.Channel(channel)), zap.String("error", l.redact(err.Error())))
		}
		if err != nil {
			accepted.Store(false)
			wait.For(ctx, RetryEvery)
		}
	}
}

// Logger discards everything until LogTo.
func (l *Link) Logger() *zap.Logger { return cmp.Or(l.logger.Load(), zap.NewNop()) }

// LogTo sets the logger. What go-redis would print, a line for each failed dial,
// goes there too, at debug level; the library has one logger for the whole process.
func (l *Link) LogTo(logger *zap.Logger) {
	l.logger.Store(logger)
	redis.SetLogger(libraryLog{l})
}

type libraryLog struct{ *Link }

func (l libraryLog) Printf(_ context.Context, format string, args ...any) {
	l.Logger().Debug(l.redact(fmt.Sprintf(format, args...)))
}

// Close ends the connections.
func (l *Link) Close() { _ = l.client.Close() }
