package retry_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"testing/cryptotest"
	"testing/synctest"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/certrotor/certrotor/internal/retry"
)

func TestCounterDoublesUntilReset(t *testing.T) {
	var c retry.Counter
	for _, most := range []time.Duration{1250 * time.Millisecond, 2500 * time.Millisecond, 5 * time.Second} {
		if wait := c.Fail(); wait < most/2 || wait > most {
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
		if f.Set(err) {
			changes = append(changes, i)
		}
	}
	if !slices.Equal(changes, []int{1, 3, 4, 6}) || f.Err() == nil {
		t.Errorf("changes at %v, ending with %v", changes, f.Err())
	}
}

func TestNoiseIsNoNewFault(t *testing.T) {
	for _, format := range []string{
		"read tcp 10.0.0.1:4000%d->10.0.0.2:6443: connection reset by peer",
		"dial tcp [fd00::%d]:6443: connection refused",
		`Get "https://api/nodes?resourceVersion=%d&timeoutSeconds=30%[1]d": EOF`,
		"too old resource version: %d (1%[1]d)",
		"stream error: stream ID %d; INTERNAL_ERROR",
		"x509: certificate has expired: current time 2026-01-01T00:00:0%dZ is after 2025-01-01T00:00:00Z",
	} {
		if !retry.Same(fmt.Errorf(format, 1), fmt.Errorf(format, 2)) {
			t.Errorf("%q counts as new", format)
		}
	}
	for _, format := range []string{"status 50%d", "the signer left out IP:10.0.0.%d", "dial tcp 10.0.0.1:6443: error %d"} {
		if retry.Same(fmt.Errorf(format, 1), fmt.Errorf(format, 2)) {
			t.Errorf("%q hides a new fault", format)
		}
	}
}

func TestClientsThatWereRefusedTogetherComeBackApart(t *testing.T) {
	cryptotest.SetGlobalRandom(t, 1)
	var perSecond [5]int
	for range 1000 {
		var c retry.Counter
		wait := c.FailAfter(10 * time.Second)
		if wait < 10*time.Second || wait >= 15*time.Second {
			t.Fatalf("waits %v", wait)
		}
		perSecond[wait/time.Second-10]++
	}
	if slices.Max(perSecond[:]) > 250 {
		t.Errorf("they come back as %v", perSecond)
	}
}

func TestLoopObeysRetryAfterAndLogsOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var tries, logged int
		last := time.Now()
		err := retry.Loop{Log: func(error) { logged++ }}.Do(t.Context(), func() error {
			if tries++; tries > 1 && time.Since(last) < time.Minute {
				t.Errorf("try %d came after %v", tries, time.Since(last))
			}
			if last = time.Now(); tries == 5 {
				return nil
			}
			return fmt.Errorf("from 10.0.0.1:%d: %w", tries, apierrors.NewTooManyRequests("busy", 60))
		})
		if err != nil || tries != 5 || logged != 1 {
			t.Errorf("%d tries, logged %d times: %v", tries, logged, err)
		}
	})
}

func TestLoopGivesUpWithTheLastError(t *testing.T) {
	for name, test := range map[string]struct {
		loop  retry.Loop
		err   error
		tries int
	}{
		"an error that is final":   {retry.Loop{If: retry.IsBusy}, errors.New("no"), 1},
		"too many tries":           {retry.Loop{Tries: 3}, errors.New("no"), 3},
		"a wait past the deadline": {retry.Loop{}, apierrors.NewTooManyRequests("", 90), 1},
	} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			tries := 0
			if err := test.loop.Do(ctx, func() error { tries++; return test.err }); !errors.Is(err, test.err) || tries != test.tries || ctx.Err() != nil {
				t.Errorf("%s: %d tries: %v", name, tries, err)
			}
		})
	}
}
