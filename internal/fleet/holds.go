package fleet

import (
	"context"
	"crypto/rand"
	_ "embed"
	"encoding/json"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/caddybreaker/caddy-breaker/internal/fleet/link"
	"github.com/caddybreaker/caddy-breaker/internal/holds"
)

// holdsKey is the one key that never expires.
const holdsKey = "holds"

// heldRules is how far the host's book and the fleet's are known to agree.
type heldRules struct {
	version string // of the fleet's, when last merged
	changed bool   // the host's, since
}

var (
	//go:embed holds.lua
	holdsSource string
	holdsScript = link.NewScript(holdsSource)
)

// HoldsChanged has the other instances merge the host's book with theirs.
func (c *Client) HoldsChanged() { c.leave(func(n *notes) { n.holdsChanged = true }) }

// shareHolds merges the two books, until the fleet's lacks nothing.
func (c *Client) shareHolds(ctx context.Context, version string) error {
	if version == c.holds.version && !c.holds.changed {
		return nil
	}
	var update []any
	for {
		reply, err := c.link.Run(ctx, holdsScript, []string{c.link.Key(holdsKey)}, update...)
		if err != nil {
			return err
		}
		var theirs []holds.Rule
		if err := json.Unmarshal([]byte(reply[1]), &theirs); err != nil {
			c.link.Logger().Error("the holds in redis are unreadable", zap.Error(err))
		}
		// By the time of day, which is what a book goes by.
		now := c.clock.now()
		ahead := now.Round(0).Sub(time.UnixMicro(int64(c.clock.stampOf(now)))).Round(time.Millisecond)
		c.mergeHolds(shifted(theirs, ahead))

		own := c.host.Holds.Rules()
		lacking := slices.ContainsFunc(own, func(rule holds.Rule) bool {
			return !slices.ContainsFunc(theirs, func(r holds.Rule) bool { return r.Sequence == rule.Sequence && r.Origin == rule.Origin })
		})
		if !lacking {
			c.holds = heldRules{version: reply[0]}
			return nil
		}
		rules, err := json.Marshal(shifted(own, -ahead))
		if err != nil {
			return err
		}
		update = []any{reply[0], rand.Text(), rules, c.link.Channel(bellChannel), c.link.Instance}
	}
}

func (c *Client) mergeHolds(theirs []holds.Rule) {
	added, err := c.host.Holds.Merge(theirs)
	if err != nil {
		c.link.Logger().Error("the fleet's holds apply, but are not on this instance's disk", zap.Error(err))
	}
	for _, rule := range slices.Backward(added) {
		if rule.Holds(c.clock.now()) {
			c.host.Held(&rule.Hold)
		}
	}
}

func shifted(rules []holds.Rule, by time.Duration) []holds.Rule {
	rules = slices.Clone(rules)
	for i := range rules {
		rule := &rules[i]
		if rule.Since = rule.Since.Add(by); !rule.Until.IsZero() {
			rule.Until = rule.Until.Add(by)
		}
	}
	return rules
}
