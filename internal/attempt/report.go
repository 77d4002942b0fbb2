package attempt

import "github.com/caddybreaker/caddy-breaker/breaker"

// A Report says what the layers did with a request, for placeholders, access
// logs and traces. Each layer fills in what it knows.
type Report struct {
	// Route and Key name the circuit that refused the request, or else the
	// nearest to the proxy. Route is nil if the request never got there.
	Route *RouteName
	Key   string
	// Reason is the name of a refusal or the cause of a failure.
	Reason string
	// RetryAfter is a refusal's, in seconds.
	RetryAfter int
	// State is the circuit's when the request came.
	State breaker.State
}

// A RouteName is what operators know one proxy under one directive by.
type RouteName struct{ Breaker, Label string }

// TurningAway is the layer that sees every request which we end ourselves, before
// an outer layer makes a better answer of it.
func TurningAway(next Handler) Handler { return &turningAway{next} }

type turningAway struct{ next Handler }

// Serve notes a refusal in the Report, and keeps our answer from waiting for an upload.
func (t *turningAway) Serve(x *Exchange) *Outcome {
	o := t.next.Serve(x)
	if o.Kind == Refused {
		if x.Report.Reason = o.Refusal.Name; o.Refusal.Temporary() {
			x.Report.RetryAfter = o.Refusal.RetryAfter()
		}
	}
	if (o.Kind == Refused || o.Kind == TimedOut || o.Kind == Expired) && x.bodyMayLag() {
		// To reuse an HTTP/1 connection, net/http reads the body before it answers.
		x.W.Header().Set("Connection", "close")
	}
	return o
}

func (x *Exchange) bodyMayLag() bool {
	u := x.upload
	return u != nil && x.R.ProtoMajor == 1 && !u.done.Load() &&
		(u.underWay() || u.length < 0 || u.length >= bigUpload || x.R.Header.Get("Expect") != "")
}
