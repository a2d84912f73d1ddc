package latest_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/certrotor/certrotor/internal/latest"
)

func ready(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func TestOnlyAnotherPointerIsAChange(t *testing.T) {
	var value latest.Value[int]
	one := new(1)
	for i, step := range []struct {
		store   *int
		changes bool
	}{{nil, false}, {one, true}, {one, false}, {new(1), true}, {nil, true}} {
		first, second := value.Changed(), value.Changed()
		value.Store(step.store)
		if ready(first) != step.changes || ready(second) != step.changes || value.Load() != step.store {
			t.Errorf("step %d", i)
		}
	}
}

func TestWaitEndsWithAValueOrTheContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var value latest.Value[int]
		time.AfterFunc(time.Hour, func() { value.Store(new(7)) })
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		if _, err := value.Wait(ctx); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("got %v", err)
		}
		if got, err := value.Wait(t.Context()); err != nil || *got != 7 {
			t.Errorf("got %v, %v", got, err)
		}
	})
}

func TestWakeupsMerge(t *testing.T) {
	wake := latest.NewWakeup()
	wake.Send()
	wake.Send()
	if !ready(wake) || ready(wake) {
		t.Error("two calls are not one wake-up")
	}
}

func TestChangesMissesNoneAndEndsWithItsContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var signal latest.Signal
		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		rounds := 0
		for range latest.Changes(ctx, func() <-chan struct{} { return nil }, signal.Changed) {
			if rounds++; rounds < 3 {
				signal.Send()
			}
		}
		if rounds != 3 {
			t.Errorf("%d rounds after two changes", rounds)
		}
	})
}
