package retry_test

import (
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/certrotor/certrotor/internal/retry"
)

func TestCounterDoublesUntilReset(t *testing.T) {
	var c retry.Counter
	for _, least := range []time.Duration{time.Second, 2 * time.Second, 4 * time.Second} {
		if wait := c.Fail(); wait < least || wait > least/4*5 {
			t.Errorf("failure %d waits %v", c.Failures(), wait)
		}
	}
	c.Reset()
	if wait := c.Fail(); wait >= 2*time.Second || c.Failures() != 1 {
		t.Errorf("after a reset, failure %d waits %v", c.Failures(), wait)
	}
}

func TestFaultTellsOfEachChangeOnce(t *testing.T) {
	var f retry.Fault
	var changes []int
	for i, err := range []error{nil, errors.New("a"), errors.New("a"), errors.New("b"), nil, nil, errors.New("b")} {
		f.Set(err, func() { changes = append(changes, i) })
	}
	if !slices.Equal(changes, []int{1, 3, 4, 6}) || f.Err() == nil {
		t.Errorf("changes at %v, ending with %v", changes, f.Err())
	}
}
