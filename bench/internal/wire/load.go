package wire

import (
	"cmp"
	"net/http"
	"sync"
	"sync/atomic"
	"time"
)

// ClosedLoop has each of several callers call send again as soon as it returns,
// for the duration or until it fails. It returns the number of calls.
func ClosedLoop(callers int, duration time.Duration, send func() error) (int, error) {
	end := time.Now().Add(duration)
	return loop(callers, func(int) bool { return time.Now().Before(end) }, func(int) error { return send() })
}

// Each is a closed loop that calls send once for each number below n.
func Each(callers, n int, send func(i int) error) error {
	_, err := loop(callers, func(i int) bool { return i < n }, send)
	return err
}

func loop(callers int, goesOn func(i int) bool, send func(i int) error) (int, error) {
	var next, calls atomic.Int64
	var wg sync.WaitGroup
	errs := make([]error, callers)
	for caller := range callers {
		wg.Go(func() {
			for i := int(next.Add(1) - 1); errs[caller] == nil && goesOn(i); i = int(next.Add(1) - 1) {
				errs[caller] = send(i)
				calls.Add(1)
			}
		})
	}
	wg.Wait()
	return int(calls.Load()), cmp.Or(errs...)
}

// OpenLoop calls send at an even rate per second, each call on a goroutine of
// its own however slow the earlier ones are, and waits for them all.
func OpenLoop(rate float64, duration time.Duration, send func(i int)) {
	var wg sync.WaitGroup
	start := time.Now()
	for i := range int(rate * duration.Seconds()) {
		time.Sleep(time.Until(start.Add(time.Duration(float64(i) / rate * float64(time.Second)))))
		wg.Go(func() { send(i) })
	}
	wg.Wait()
}

// Latencies sends a request in an open loop, and returns how many milliseconds each 200 took.
func (c *Client) Latencies(rate float64, duration time.Duration, request []byte) ([]float64, error) {
	millis := make([]float64, int(rate*duration.Seconds()))
	errs := make([]error, len(millis))
	OpenLoop(rate, duration, func(i int) {
		start := time.Now()
		errs[i] = c.Expect(http.StatusOK, request)
		millis[i] = time.Since(start).Seconds() * 1000
	})
	return millis, cmp.Or(errs...)
}
