package wallclock

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/utils/clock"
)

func TestSystemClockIsWallTime(t *testing.T) {
	if now := (Clock{}).Now(); now.String() != now.Round(0).String() {
		t.Errorf("the time is %v", now)
	}
}

func TestAlarmSleepsInSlices(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for _, test := range []struct {
			clock    Clock
			in, want time.Duration
		}{
			{Clock{}, time.Hour, Slice},
			{Clock{Source: clock.RealClock{}}, time.Hour, Slice},
			{Clock{Source: clock.RealClock{}}, time.Second, time.Second},
			{Clock{}, -time.Hour, 0},
		} {
			start := time.Now()
			if <-test.clock.Alarm(start.Add(test.in)); time.Since(start) != test.want {
				t.Errorf("%+v fired after %v", test, time.Since(start))
			}
		}
		if (Clock{}).Alarm(time.Time{}) != nil {
			t.Error("a zero deadline fires")
		}
	})
}

func TestSleepEndsWithTheContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		if start := time.Now(); !Sleep(ctx, time.Second) || Sleep(ctx, time.Hour) || time.Since(start) != time.Minute {
			t.Errorf("slept for %v", time.Since(start))
		}
	})
}
