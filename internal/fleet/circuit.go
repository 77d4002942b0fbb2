package fleet

import (
	"cmp"
	"time"
	"unique"

	"github.com/caddybreaker/caddy-breaker/breaker"
)

const (
	// trustSuccessFor is how long an instance's own success outweighs another's trip.
	trustSuccessFor = time.Second
	// disputeAfter keeps calls that were in flight at a trip from disputing it.
	disputeAfter = 250 * time.Millisecond
	// relapseWithin is how soon after another's close a trip suggests that the fault is here.
	// It is long, since an instance with few requests takes minutes to trip again.
	relapseWithin = 15 * time.Minute
	// After this many cooldowns in a row by one instance the others stop starting
	// theirs anew. Else a busy instance that alone fails would keep every turn.
	maxStreak = 3
)

// A circuit is the fleet's record of one, and how this instance stands to it.
type circuit struct {
	record
	standing
	table     unique.Handle[Name]
	followed  stamp     // At of the last record that the local circuit has been squared with
	declined  stamp     // At of the first of the open records that it has declined in a row
	own       *event    // not in the log yet
	claiming  bool      // a request wants to probe
	heldSince time.Time // when this instance got its turn
}

// standing tells a fault of this instance from the upstream's.
type standing struct {
	witness bool // it has failed here, in this outage
	doubted bool // and again after it worked elsewhere
	alone   bool // it stays open here, and unshared, although the fleet's is closed
	// overruledAt is when a witness last closed on another's word.
	overruledAt time.Time
}

func (k *circuit) circuitID() circuitID { return circuitID{k.table, k.Key} }

func (c *Client) add(id circuitID) *circuit {
	k := &circuit{record: record{Name: id.table.Value(), Key: id.key}, table: id.table}
	c.circuits[id] = k
	return k
}

func (c *Client) noteEvent(id circuitID, e event) {
	t, k := c.tables[id.table], c.circuits[id]
	if t == nil {
		return
	}
	if k != nil && k.alone {
		// A trip means that it has recovered since, and the note of that was overwritten.
		stillAlone := e.open && e.fromProbe
		k.standing = standing{witness: stillAlone, doubted: stillAlone, alone: stillAlone}
		if stillAlone || !e.open {
			return
		}
	}
	// The end of a shared outage, or of a turn, is covered by the quota that its start took.
	covered := k != nil && k.Kind == kindOpen && (!e.open || k.Holder == c.link.Instance)
	if full := k == nil && id.key != "" && len(c.circuits) >= 2*maxRecords; full || !covered && !t.mayShare(id.key) {
		c.turns.Delete(id)
		return
	}
	if k == nil {
		k = c.add(id)
	}

	if !e.open {
		k.standing = standing{}
	} else if k.witness = true; !e.fromProbe {
		since := e.at.Sub(k.overruledAt)
		k.doubted = since < relapseWithin && !t.SucceededWithin(id.key, since)
	}
	k.own, k.claiming = &e, false
	c.unsent[k] = struct{}{}
}

func (c *Client) applyRecord(r record) {
	id := circuitID{unique.Make(r.Name), r.Key}
	k := c.circuits[id]
	if k == nil {
		k = c.add(id)
	}
	if c.isUndone(&r, r.At) {
		r.Kind = kindClosed
	}
	if r.At < k.At { // Redis has lost a later record, and an instance that missed it has written this one
		if k.seq = 0; r.Kind == kindOpen || k.Kind == kindOpen {
			c.unsent[k] = struct{}{}
		}
		return
	}
	r.Name, r.Key = k.Name, k.Key // one copy of the strings
	k.record, k.claiming = r, false
	delete(c.unsent, k)
	c.reconcile(k)
}

// reconcile lets the later of the fleet's record and this instance's event win.
func (c *Client) reconcile(k *circuit) {
	t := c.tables[k.table]
	if t == nil || k.Kind == "" {
		return
	}
	if k.own != nil {
		switch at := c.clock.fix(&k.own.moment); {
		case at == k.At && k.By == c.link.Instance:
			k.followed = k.At
		case c.isNews(t, k):
			c.unsent[k] = struct{}{}
			return
		default:
			k.followed = 0
		}
		k.own = nil
	}
	if k.followed != k.At {
		if k.Kind == kindOpen {
			c.followOutage(t, k)
		} else {
			c.followRecovery(t, k)
		}
		k.followed = k.At
	}
	c.publishTurn(k)
}

// isNews reports whether k's own event should replace its record.
func (c *Client) isNews(t *table, k *circuit) bool {
	switch at := c.clock.fix(&k.own.moment); {
	case at <= k.At || c.isUndone(&k.record, at):
		return false
	case !k.own.open:
		return true
	case !k.own.fromProbe:
		// Every instance under load trips during the fleet's first cooldown.
		return k.Kind != kindOpen || at >= k.Probe
	case k.Kind == kindClosed && k.followed != k.At:
		// An instance that was frozen or cut off may have probed an outage that is over.
		outage, _ := t.Circuits.Outage(k.Key)
		return outage.Age < c.clock.since(k.At)
	default:
		return true
	}
}

func (c *Client) followOutage(t *table, k *circuit) {
	closed, cooled := t.Circuits.State(k.Key) == breaker.Closed, c.clock.since(k.At)
	declined := cmp.Or(k.declined, k.At)
	k.alone, k.declined = false, 0
	switch {
	case closed && t.SucceededWithin(k.Key, max(trustSuccessFor, cooled)):
		k.declined = declined
		c.watched[k] = struct{}{}
	case !closed && k.Streak >= maxStreak && k.followed != 0:
	default:
		outage := breaker.Outage{
			Age: c.clock.since(k.Began), Cooled: cooled, Wait: (k.Probe - k.At).duration(),
			Failures: k.Failures, Cause: k.Cause, ByRate: k.ByRate,
		}
		why := breaker.Status{Failures: k.Failures, Cause: k.Cause, ByRate: k.ByRate}.Explain()
		t.Circuits.Adopt(k.Key, outage, "on "+k.By+": "+why)
	}
}

func (c *Client) followRecovery(t *table, k *circuit) {
	k.declined = 0
	switch {
	case t.Circuits.State(k.Key) == breaker.Closed:
	case k.alone || k.witness && (k.Disputed || k.doubted):
		k.alone = true
	default:
		var overruledAt time.Time
		if k.witness {
			overruledAt = c.clock.now()
		}
		k.standing = standing{overruledAt: overruledAt}
		t.Circuits.AdoptRecovery(k.Key, "on "+k.By+": a request succeeded")
	}
}

// review looks at the circuits that can have news without a transition: those
// whose trip this instance has declined, and those that it holds the turn of.
func (c *Client) review() {
	for k := range c.watched {
		t := c.tables[k.table]
		if t == nil || k.Kind != kindOpen || !c.holdsTurn(k) && t.Circuits.State(k.Key) != breaker.Closed {
			delete(c.watched, k)
		} else if _, ok := c.amendment(t, k); ok {
			c.unsent[k] = struct{}{}
		}
	}
}

// recordFor returns what this instance has to write of k, if anything.
func (c *Client) recordFor(k *circuit) (record, bool) {
	t := c.tables[k.table]
	if t != nil && k.own != nil {
		if outage, open := t.Circuits.Outage(k.Key); open == k.own.open && c.isNews(t, k) {
			return c.eventRecord(k, outage), true
		}
		k.own, k.followed = nil, 0
		c.reconcile(k)
	}
	if t != nil && k.Kind == kindOpen {
		if r, ok := c.amendment(t, k); ok {
			return r, true
		}
	}
	return k.record, k.seq == 0 && k.Kind != "" // Redis has lost it
}

func (c *Client) eventRecord(k *circuit, outage breaker.Outage) record {
	r := record{Kind: kindClosed, At: c.clock.fix(&k.own.moment), By: c.link.Instance, Name: k.Name, Key: k.Key}
	if k.own.open {
		r.Kind, r.Began, r.Probe = kindOpen, r.At.add(outage.Cooled-outage.Age), r.At.add(outage.Wait)
		r.Failures, r.Cause, r.ByRate, r.Streak = outage.Failures, outage.Cause, outage.ByRate, 1
		if k.Kind == kindOpen && k.By == r.By {
			r.Streak += k.Streak
		}
	}
	return r
}

// amendment returns a change to an open record: a dispute, or one of whose turn it is.
func (c *Client) amendment(t *table, k *circuit) (record, bool) {
	status := t.Circuits.Status(k.Key)
	if status.State != breaker.Closed {
		return c.turnRecord(k, status)
	}
	if k.declined == 0 || status.Failures > 0 || !t.SucceededWithin(k.Key, c.clock.since(k.declined)-disputeAfter) {
		return record{}, false
	}
	now := c.clock.moment()
	return record{Kind: kindClosed, At: c.clock.fix(&now), By: c.link.Instance, Name: k.Name, Key: k.Key, Disputed: true}, true
}
