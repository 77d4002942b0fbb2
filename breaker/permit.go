package breaker

import "time"

// A Permit stands for one admitted call. The first of Success, Failure, Fail and
// Release ends it and the rest do nothing, so Release can be deferred. A verdict
// on a call admitted before its circuit's last transition or reset never opens
// or closes the circuit. A Permit is not safe for concurrent use.
type Permit struct {
	breaker *Breaker // nil once ended
	code    string
	stamp   stamp
}

// A Failure says more about a failed call. Every field is optional.
type Failure struct {
	// Cause shows in [Status] and [Transition].
	Cause string
	// RetryAfter lengthens the cooldown that this failure starts, up to the longest.
	RetryAfter time.Duration
	// TimedOut says that the call waited as long as any call may, so that those
	// admitted before it are decided too.
	TimedOut bool
	// Silent says that no call for its code succeeded while it waited in vain.
	Silent bool
	// Suspect names a part of the service that may be broken on its own. Under
	// [WithAdaptiveThreshold], a run of failures with one suspect leaves the
	// circuit closed.
	Suspect string
}

// IsProbe reports whether the call is a half-open circuit's probe.
func (p *Permit) IsProbe() bool { return p.stamp.role() == roleProbe }

// RetryAfter returns, for a refused call, the time left of the cooldown. It is
// zero when a probe is under way or the circuit is ramping up.
func (p *Permit) RetryAfter() time.Duration { return p.stamp.wait() }

// Success ends the permit, clearing the count. A probe's success closes the circuit.
func (p *Permit) Success() {
	if b := p.end(); b != nil && p.stamp&^numberMask != newStamp(roleUnrecorded, b.epoch.Load(), 0) {
		b.succeed(p.code, p.stamp)
	}
}

// Failure ends the permit, counting a failure. A probe's failure starts a new cooldown.
func (p *Permit) Failure() { p.Fail(Failure{}) }

// Fail is Failure with details. When f.Suspect alone made a run that would have
// opened the circuit, it clears the count and returns the run's length, so that
// the caller can cut off the suspect instead. Otherwise it returns 0.
func (p *Permit) Fail(f Failure) (suspectFailures int) {
	if b := p.end(); b != nil {
		return b.fail(p.code, p.stamp, f)
	}
	return 0
}

// Release ends the permit with no verdict. A probe's slot goes to the next call.
func (p *Permit) Release() {
	if b := p.end(); b != nil {
		b.release(p.code, p.stamp)
	}
}

// Yield hands a probe's slot to the next call and keeps the permit. Whichever
// of the probes first has a verdict decides.
func (p *Permit) Yield() {
	if p.breaker != nil && p.IsProbe() {
		p.breaker.release(p.code, p.stamp)
	}
}

// For returns a permit by which the same call speaks for another code. Its
// verdict acts like [Breaker.RecordSuccess] or [Breaker.RecordFailure], unless
// that circuit has changed state since the call was admitted. Call it before p ends.
func (p *Permit) For(code string) Permit {
	return Permit{p.breaker, code, newStamp(roleHearsay, p.stamp.epochBits(), 0)}
}

func (p *Permit) end() *Breaker {
	b := p.breaker
	p.breaker = nil
	return b
}
