// Package wallclock waits for times of day. Go's timers follow the monotonic
// clock, which stops during a suspend and ignores a step of the wall clock.
package wallclock

import (
	"context"
	"time"

	"k8s.io/utils/clock"
)

// Slice is the longest time for which a jump of the wall clock goes unnoticed.
const Slice = 50 * time.Second

// FilePoll is how often a writer looks whether its files are still there and whole.
const FilePoll = 5 * time.Second

// A Clock tells the time of day. The zero Clock is the system's.
type Clock struct {
	Source clock.PassiveClock
}

// Now returns the time without a monotonic reading, so that it compares as wall time.
func (c Clock) Now() time.Time {
	if c.Source != nil {
		return c.Source.Now().Round(0)
	}
	return time.Now().Round(0)
}

// Alarm returns a channel that fires at the deadline or after a Slice,
// whichever is first; the caller then reads the clock again. A zero deadline never fires.
func (c Clock) Alarm(deadline time.Time) <-chan time.Time {
	if deadline.IsZero() {
		return nil
	}
	return time.After(min(deadline.Sub(c.Now()), Slice))
}

// Sleep waits for d on the monotonic clock, and reports false if ctx ended first.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return ctx.Err() == nil
	case <-ctx.Done():
		return false
	}
}
