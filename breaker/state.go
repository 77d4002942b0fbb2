package breaker

import (
	"strconv"
	"time"
)

// State is what a circuit does with a call.
type State uint8

// The states of a circuit.
const (
	Closed   State = iota // calls go ahead
	Open                  // calls are refused until the cooldown ends
	HalfOpen              // one probe goes ahead and the rest are refused
)

// String returns "closed", "open" or "half_open".
func (s State) String() string {
	switch s {
	case Open:
		return "open"
	case HalfOpen:
		return "half_open"
	default:
		return "closed"
	}
}

// Status describes one circuit at one moment.
type Status struct {
	Code     string
	State    State
	Failures int    // since the last success
	Cause    string // of the last failure
	// RampEnds is zero unless the circuit is closed and still admits only a share; see [WithRamp].
	RampEnds time.Time

	// The rest is zero while the circuit is closed.
	OpenedAt  time.Time // when the outage began
	NextProbe time.Time // when the cooldown ends, or ended
	Probing   bool      // a probe holds the slot
	ByRate    bool      // the failure rate opened it
}

// Explain says in plain words why the circuit is not closed.
func (s Status) Explain() string {
	switch {
	case s.ByRate:
		return withLast("failure rate reached", s.Cause)
	case s.Failures == 1:
		return withLast("1 failure", s.Cause)
	default:
		return withLast(strconv.Itoa(s.Failures)+" failures in a row", s.Cause)
	}
}

// Healthy reports whether the circuit is closed, with no failures on its count and no ramp.
func (s Status) Healthy() bool { return s.State == Closed && s.Failures == 0 && s.RampEnds.IsZero() }

// CauseReset is the Cause of a Transition by [Breaker.Reset] or [Breaker.ResetAll].
const CauseReset = "reset"

// A Transition is a change of state. The one to [HalfOpen] happens when the
// probe is admitted.
type Transition struct {
	Code     string
	From, To State
	Cause    string        // in plain words: "5 failures in a row; last: timeout"
	Wait     time.Duration // the cooldown, when To is Open
	Adopted  bool          // made by [Breaker.Adopt] or [Breaker.AdoptRecovery]
}
