// Package retry has what every loop that retries needs: a back-off counter, and
// a way to log a lasting fault once.
package retry

import (
	"cmp"
	"fmt"
	"time"

	"github.com/certrotor/certrotor/internal/chance"
	"github.com/certrotor/certrotor/jitter"
)

// A Counter counts failures in a row. The zero Counter uses [jitter.APIBackoff].
type Counter struct {
	Backoff  jitter.Backoff
	failures int
}

// Fail counts a failure, and returns how long to wait.
func (c *Counter) Fail() time.Duration {
	c.failures++
	return cmp.Or(c.Backoff, jitter.APIBackoff()).Delay(c.failures, chance.Fraction())
}

// Failures returns the number of failures since the last Reset.
func (c *Counter) Failures() int { return c.failures }

// Reset follows a success.
func (c *Counter) Reset() { c.failures = 0 }

// A Fault is the latest outcome of something that is tried again and again. The zero Fault has no error.
type Fault struct{ err error }

// Set records an outcome, which is nil for a success. If it reads otherwise
// than the one before, Set calls onChange, which is the place to log it.
func (f *Fault) Set(err error, onChange func()) {
	same := fmt.Sprint(err) == fmt.Sprint(f.err)
	f.err = err
	if !same {
		onChange()
	}
}

// Err returns the latest outcome.
func (f *Fault) Err() error { return f.err }
