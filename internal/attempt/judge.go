package attempt

import (
	"net/http"
	"strconv"
	"time"
)

// StreamProof is how long an answer must stream to show that the upstream works.
const StreamProof = time.Second

// A Verdict is what an outcome says about the upstream.
type Verdict uint8

// The verdicts.
const (
	None Verdict = iota
	Success
	Failure
	// Abandoned is a client that left after a long wait. It is a failure if
	// nothing else on the circuit succeeded meanwhile.
	Abandoned
)

// StatusLimit is above every status that a set can hold.
const StatusLimit = 600

// Statuses is a set of HTTP status codes.
type Statuses [StatusLimit/64 + 1]uint64

// Has reports whether status is in the set.
func (s *Statuses) Has(status int) bool {
	return status >= 0 && status < StatusLimit && s[status/64]&(1<<(status%64)) != 0
}

// Put puts a status in the set.
func (s *Statuses) Put(status int) { s[status/64] |= 1 << (status % 64) }

// Add puts other's statuses in the set.
func (s *Statuses) Add(other *Statuses) {
	for i, bits := range other {
		s[i] |= bits
	}
}

// A Judge gives verdicts by one directive's settings.
type Judge struct {
	FailureStatus Statuses
	// Slow makes later headers a failure; zero for off.
	Slow time.Duration
	// Patience is how long a client must have waited for its leaving to count.
	Patience time.Duration
}

// Rejects reports whether the answer's own status says that it failed.
func (j *Judge) Rejects(o *Outcome) bool {
	return j.FailureStatus.Has(o.Status) || o.grpc.failed()
}

// Unserved reports whether the request was refused for now, or has failed, with
// nothing sent to the client yet.
func (j *Judge) Unserved(o *Outcome) bool {
	switch o.Kind {
	case Unreachable, Broken, TimedOut, Expired:
		return true
	case Refused:
		return o.Refusal.Temporary()
	case Answered:
		return o.Held() && j.Rejects(o)
	default:
		return false
	}
}

// Verdict judges o, and names the cause of a failure. For an answer that has
// not ended, Success means so far.
func (j *Judge) Verdict(o *Outcome) (verdict Verdict, cause string) {
	switch o.Kind {
	case Answered:
		return j.judgeAnswer(o)
	case Unreachable, Broken:
		if !o.provoked {
			return Failure, o.trouble
		}
	case TimedOut:
		return Failure, "timeout"
	case Left:
		if o.Waited >= j.Patience && !o.balancing && !o.provoked {
			return Abandoned, "no answer before the client left"
		}
	case Expired, BadRequest, Refused, Replaced:
	}
	return None, ""
}

func (j *Judge) judgeAnswer(o *Outcome) (verdict Verdict, cause string) {
	switch {
	case j.FailureStatus.Has(o.Status):
		cause = "status " + strconv.Itoa(o.Status)
	case o.grpc.failed():
		cause = "gRPC status " + grpcFailures[o.grpc]
	case o.ending == endedByUpstream:
		cause = "answer broken off"
	case o.ending == endedByDeadline:
		cause = "timeout"
	case j.Slow > 0 && o.Waited > j.Slow:
		cause = "slow answer"
	case o.ending == endedByClient && o.streamed < StreamProof:
		return None, ""
	default:
		return Success, ""
	}
	if o.provoked {
		return None, ""
	}
	return Failure, cause
}

// CodeFault reports whether the answer blames the code that ran, as a 500 does,
// and so may be the fault of one endpoint alone.
func (o *Outcome) CodeFault() bool {
	return o.Status == http.StatusInternalServerError || o.grpc == grpcUnknown || o.grpc == grpcInternal
}
