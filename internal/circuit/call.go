package circuit

import (
	"cmp"
	"sync"
	"time"

	"github.com/caddybreaker/caddy-breaker/breaker"
	"github.com/caddybreaker/caddy-breaker/internal/attempt"
	"github.com/caddybreaker/caddy-breaker/internal/keys"
)

// uploadGrace is how long a probe may upload before the next request gets its slot.
const uploadGrace = time.Second

// A call is an admitted request, up to its one verdict. That comes as soon as it
// is certain, which for a stream is long before the request ends.
type call struct {
	route *Route
	x     *attempt.Exchange
	// shadowTimer is the timeout that shadow doesn't enforce.
	shadowTimer *attempt.WaitTimer

	mu sync.Mutex // timers use the rest too
	admission
	timer    *time.Timer
	endpoint string // with upstream_header: the host and endpoint,
	named    string // and the code that the answer names
	answered bool
	vouched  bool // its stream has counted as a success
	over     bool
}

func begin(route *Route, x *attempt.Exchange, admitted admission) *call {
	c := &call{route: route, x: x, admission: admitted}
	x.Watchers = append(x.Watchers, c)
	if route.Key.Kind == keys.UpstreamHeader {
		c.endpoint = siteEndpoint(x.R)
	}
	if route.Shadow && route.shadowClock != nil {
		c.shadowTimer = new(attempt.WaitTimer)
		c.shadowTimer.Start(route.shadowClock, x, attempt.Now(), c)
	}
	if admitted.permit.IsProbe() && x.R.ContentLength != 0 {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.timer = time.AfterFunc(uploadGrace, c.checkUpload)
	}
	return c
}

// Closed tells the retry layer whether to go on. A probe's circuit is not closed.
func (c *call) Closed() bool {
	_, state := c.route.StateOf(c.x.R)
	return c.route.Shadow || !c.onPage && state == breaker.Closed
}

func (c *call) checkUpload() {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.over || c.answered:
	case c.x.Uploading():
		c.permit.Yield()
	default: // the upload may not have begun
		c.timer.Reset(uploadGrace)
	}
}

// WaitOver is the timeout under shadow.
func (c *call) WaitOver() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.give(attempt.Failure, breaker.Failure{Cause: "timeout", TimedOut: true})
}

// Committed settles what the headers alone decide.
func (c *call) Committed(o *attempt.Outcome) {
	if verdict, _ := c.route.Judge.Verdict(o); verdict != attempt.Success || o.Upgraded() {
		c.settle(o)
		return
	}
	c.stopShadowTimer()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.readAnswer(o)
	if c.permit.IsProbe() {
		c.stopTimer()
		c.timer = time.AfterFunc(attempt.StreamProof, func() {
			c.mu.Lock()
			defer c.mu.Unlock()
			c.give(attempt.Success, breaker.Failure{})
		})
	} else if _, sized := o.Header["Content-Length"]; !sized {
		c.watchStream()
	}
}

// watchStream lets a stream vouch for its circuit long before it ends. Otherwise
// a route of streams would seem to have nothing but failures. It needs c.mu.
func (c *call) watchStream() {
	route, key := c.route, cmp.Or(c.named, c.key)
	if route.noteSuccess(key, attempt.Success) {
		c.notePageSuccess()
	}
	if !route.Rated && (route.circuits.Empty() || route.circuits.Status(key).Failures == 0) {
		return // a success would change nothing
	}
	c.timer = time.AfterFunc(attempt.StreamProof, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if !c.over && !route.streamsBreak.Load() && route.circuits.State(key) == breaker.Closed {
			permit := c.permit.For(key)
			permit.Success()
			c.vouched = true
		}
	})
}

func (c *call) readAnswer(o *attempt.Outcome) {
	if c.endpoint != "" && !c.answered {
		c.named = c.route.Key.In(o.Header)
	}
	c.answered = true
}

func (c *call) settle(o *attempt.Outcome) {
	c.stopShadowTimer()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.over {
		return
	}
	c.readAnswer(o)

	verdict, cause := c.route.Judge.Verdict(o)
	if verdict == attempt.Abandoned {
		verdict = attempt.Failure
		if c.route.successes.within(c.key, o.Waited) {
			verdict = attempt.None
		}
	}
	var failure breaker.Failure
	if verdict == attempt.Failure {
		c.route.streamsBreak.Store(o.Streamed() >= attempt.StreamProof)
		c.x.Report.Reason = cmp.Or(c.x.Report.Reason, cause)
		failure = breaker.Failure{Cause: cause, RetryAfter: o.RetryAfter(), TimedOut: o.Kind == attempt.TimedOut || o.Kind == attempt.Left}
		failure.Silent = o.Kind == attempt.TimedOut && !c.route.successes.within(c.key, o.Waited)
		if o.CodeFault() && c.named == "" && c.route.Key.Kind != keys.Endpoint {
			failure.Suspect = pageOf(c.key, c.x.R)
		}
	}
	c.give(verdict, failure)
}

// give hands the verdict to the circuits that it concerns. It needs c.mu.
func (c *call) give(verdict attempt.Verdict, failure breaker.Failure) {
	if c.over {
		return
	}
	c.over = true
	c.stopTimer()
	defer c.permit.Release()

	route := c.route
	route.Verdicts[verdict].Add(1)
	switch {
	case verdict == attempt.None, verdict == attempt.Success && c.vouched && c.named == "":
	case c.onPage:
		tell(&c.permit, verdict, failure)
	case c.named != "":
		c.giveNamed(verdict, failure)
	case failure.Suspect != "" && route.pages.State(failure.Suspect) != breaker.Closed:
		// In flight when its endpoint was cut off: no evidence against the rest.
	default:
		if route.noteSuccess(c.key, verdict) && !c.permit.IsProbe() { // a probe's may come from a timer
			c.notePageSuccess()
		}
		if failures := tell(&c.permit, verdict, failure); failures > 0 {
			route.pages.Trip(failure.Suspect, failures, failure.Cause)
		}
	}
}

func (c *call) notePageSuccess() {
	if now := nowMilliseconds(); c.route.pageNotedAt.Swap(now) != now {
		c.route.pageSuccesses.note(pageOf(c.key, c.x.R))
	}
}

// giveNamed is give for an answer that names its code.
func (c *call) giveNamed(verdict attempt.Verdict, failure breaker.Failure) {
	route := c.route
	route.learned().note(c.endpoint, c.named, verdict == attempt.Success, route)
	route.noteSuccess(c.named, verdict)
	route.noteSuccess("", attempt.Success)

	named, own := c.permit.For(c.named), c.permit.For("")
	if c.named == c.key {
		tell(&c.permit, verdict, failure)
	} else if route.circuits.State(c.named) == breaker.Closed {
		tell(&named, verdict, failure)
	}
	// Whatever it says of its code, the answer shows that the route is alive.
	if c.key == "" {
		c.permit.Success()
	} else {
		own.Success()
	}
}

func tell(permit *breaker.Permit, verdict attempt.Verdict, failure breaker.Failure) (suspectFailures int) {
	if verdict == attempt.Failure {
		return permit.Fail(failure)
	}
	permit.Success()
	return 0
}

// abort frees a probe's slot when a handler panics.
func (c *call) abort() {
	c.stopShadowTimer()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.give(attempt.None, breaker.Failure{})
}

// stopShadowTimer must not hold c.mu, which the timer takes under its own lock.
func (c *call) stopShadowTimer() {
	if c.shadowTimer != nil {
		c.shadowTimer.Stop()
	}
}

func (c *call) stopTimer() {
	if c.timer != nil {
		c.timer.Stop()
	}
}
