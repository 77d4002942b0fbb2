package fleet

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	_ "embed"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/caddybreaker/caddy-breaker/internal/api"
	"github.com/caddybreaker/caddy-breaker/internal/fleet/link"
)

const (
	bellChannel = "bell"
	// Beyond either bound the oldest records leave the log. That closes no circuit.
	maxRecords = 20_000
	recordLife = 24 * time.Hour
	pageSize   = 1000
)

// The kinds of record. Others, and unknown fields, are a newer release's and are ignored.
const (
	kindOpen   = "open"
	kindClosed = "closed"
	kindReset  = "reset"
)

// A record is the latest event of one circuit, or the latest reset of one selector.
type record struct {
	seq int64 // its place in the log; 0 if it isn't there

	Kind string `json:"kind"`
	At   stamp  `json:"at"`
	By   string `json:"by"`
	Name
	Key    string        `json:"key,omitempty"`
	Resets *api.Selector `json:"resets,omitempty"`

	// An open circuit's cooldown runs from At to Probe.
	Began    stamp  `json:"began,omitempty"`
	Probe    stamp  `json:"probe,omitempty"`
	Failures int    `json:"failures,omitempty"`
	Cause    string `json:"cause,omitempty"`
	// Streak counts the cooldowns in a row that By has started.
	Streak int `json:"streak,omitempty"`
	// Holder has the right to probe, up to Until.
	Holder string `json:"holder,omitempty"`
	Until  stamp  `json:"until,omitempty"`
	ByRate bool   `json:"by_rate,omitempty"`

	// Disputed is a close by an instance for which the upstream never stopped working.
	Disputed bool `json:"disputed,omitempty"`
}

// id is the same for records that replace each other.
func (r *record) id() string {
	text := fmt.Sprintf("%q %q %q %t %t %q", r.Breaker, r.Route, r.Keying, r.Shadow, r.Pages, r.Key)
	if r.Resets != nil {
		selector, _ := json.Marshal(r.Resets) // strings can't fail
		text = string(selector)
	}
	sum := sha256.Sum256([]byte(text))
	return hex.EncodeToString(sum[:12])
}

// A position is how far an instance has read. The epoch changes when Redis loses the log.
type position struct {
	epoch string
	seq   int64
}

// news is what the log holds after a position.
type news struct {
	position
	records      []record
	whole        bool  // the records are the whole log
	oldest       int64 // the lowest seq still there
	holdsVersion string
}

var (
	//go:embed log.lua
	logSource string
	logScript = link.NewScript(logSource)
)

// call writes those records whose circuits nobody has written since the client's
// position, and reads the log from there to its end.
func (c *Client) call(ctx context.Context, writes []record) (news, error) {
	keys := []string{c.link.Key("head"), c.link.Key("log"), c.link.Key("index"), c.link.Key(holdsKey)}
	n := news{position: c.position}
	for {
		args := []any{n.epoch, n.seq, rand.Text(), c.link.Channel(bellChannel), c.link.Instance, maxRecords, recordLife.Milliseconds(), pageSize}
		for _, r := range writes {
			body, _ := json.Marshal(r) // strings and numbers can't fail
			args = append(args, r.id(), body)
		}
		writes = nil

		sent := c.clock.now()
		reply, err := c.link.Run(ctx, logScript, keys, args...)
		if err != nil {
			return n, err
		}
		const header = 5
		if len(reply) < header {
			return n, errors.New("redis: unexpected reply")
		}
		if reply[0] != n.epoch {
			n = news{position: position{epoch: reply[0]}, whole: true}
		}
		c.clock.learn(stamp(number(reply[1])), sent, c.clock.now())
		n.seq, n.oldest, n.holdsVersion = number(reply[2]), number(reply[3]), reply[4]
		for _, entry := range reply[header:] {
			if r, ok := parseEntry(entry); ok {
				n.records = append(n.records, r)
			}
		}
		if len(reply) < header+pageSize {
			return n, nil
		}
	}
}

// parseEntry reads "<seq> <written> <id> <record>".
func parseEntry(entry string) (r record, ok bool) {
	fields := strings.SplitN(entry, " ", 4)
	ok = len(fields) == 4 && json.Unmarshal([]byte(fields[3]), &r) == nil && (r.Kind == kindReset) == (r.Resets != nil) &&
		r.At > 0 && r.At < maxStamp // else no reset could come after it
	r.seq = number(fields[0])
	return r, ok
}

func number(text string) int64 {
	n, _ := strconv.ParseInt(text, 10, 64) // 0 for none
	return n
}
