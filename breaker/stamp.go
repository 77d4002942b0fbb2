package breaker

import "time"

// A stamp packs the facts of an admission into one word. That keeps a Permit in
// registers, which makes Allow several times as fast. From the top it holds a
// role, the low bits of the table's epoch, and a number: the call's ticket, or
// which of the circuit's probes it is. A refusal's stamp is its wait.
type stamp uint64

type role uint8

// Every role has the top bit, which no wait has.
const (
	roleUnrecorded role = iota + 4 // its code had no record, so a success matters only if the epoch has moved
	roleCall
	roleProbe
	roleHearsay // counts without having been admitted
)

const (
	roleShift  = 61
	numberBits = 32
	numberMask = 1<<numberBits - 1
	epochMask  = 1<<(roleShift-numberBits) - 1

	// record is the stamp of RecordSuccess and RecordFailure, which are never late.
	record = stamp(roleHearsay)<<roleShift | 1
)

func newStamp(r role, epoch uint64, number uint32) stamp {
	return stamp(r)<<roleShift | stamp(epoch&epochMask)<<numberBits | stamp(number)
}

func refusal(wait time.Duration) Permit { return Permit{stamp: stamp(max(wait, 0))} }

func (s stamp) wait() time.Duration { return max(time.Duration(s), 0) } // a role sets the sign bit
func (s stamp) role() role          { return role(s >> roleShift) }
func (s stamp) number() uint32      { return uint32(s & numberMask) }
func (s stamp) epochBits() uint64   { return uint64(s>>numberBits) & epochMask }

// counts reports whether the verdict of a permit with stamp s may change c.
func (t *table) counts(s stamp, c *circuit) bool {
	epoch := t.epoch.Load()
	admitted := epoch - (epoch-s.epochBits())&epochMask
	return s == record || admitted >= c.epoch && (s.role() >= roleProbe || c.phase.get().closed())
}
