package approver

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/internal/wallclock"
)

const (
	// pingInterval is the pause between pings, and how long each may take.
	pingInterval = 5 * time.Second
	// renewalTime is how long a watch may take to open again before Status tells of it.
	renewalTime = time.Second
)

// startSource runs something that verdicts rely on. Nothing is judged until it calls setErr with nil.
func (l *loop) startSource(ctx context.Context, initial error, run func(setErr func(error))) {
	i := len(l.sourceErrs)
	l.sourceErrs = append(l.sourceErrs, initial)
	l.helpers.Go(func() {
		run(func(err error) { l.post(ctx, func() { l.sourceErrs[i] = err }) })
	})
}

// An interruption is the gap between two watches. Nothing is judged in it, but a short one is routine.
type interruption struct {
	kind  string
	since time.Time
}

func newInterruption(kind string) error { return interruption{kind, time.Now()} }

func (i interruption) Error() string {
	return "the watch of " + i.kind + " has ended, and is not restored yet"
}

// unlessRoutine returns nil for a watch that is only being renewed.
func unlessRoutine(err error) error {
	if gap, ok := errors.AsType[interruption](err); ok && time.Since(gap.since) < renewalTime {
		return nil
	}
	return err
}

// followPings notices an API server that hangs: to a watch, that looks like a cluster at rest.
func (l *loop) followPings(ctx context.Context) {
	l.startSource(ctx, nil, func(setErr func(error)) {
		var fault retry.Fault
		for pause := pingInterval; ; {
			wallclock.Sleep(ctx, pause)
			pingCtx, cancel := context.WithTimeout(ctx, pingInterval)
			err := l.config.Ping(pingCtx)
			cancel()
			if ctx.Err() != nil {
				return
			}
			pause = pingInterval
			if err != nil {
				err, pause = fmt.Errorf("the API server does not answer: %w", err), time.Second
			}
			fault.Set(err, func() {
				if err != nil {
					l.config.Logger.Warn("judging is paused", "error", err)
				}
				setErr(err)
			})
		}
	})
}
