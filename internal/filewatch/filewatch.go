// Package filewatch says when files may have changed. File events are only a
// wake-up: the caller reads the content and decides.
package filewatch

import (
	"context"
	"iter"
	"time"

	"github.com/certrotor/certrotor/internal/latest"
)

const (
	// DefaultPoll covers what events miss: a network mount, a renamed parent
	// folder, an exhausted inotify limit.
	DefaultPoll = 5 * time.Second
	// A burst of events, such as a write in place, passes as one. It ends with
	// a quiet spell, or at the latest after longestBurst.
	quiet        = 40 * time.Millisecond
	longestBurst = 400 * time.Millisecond
)

// Wakeups yields once at the start, then after each event on the paths or on
// the links that lead to them, and at each poll, until ctx ends.
func Wakeups(ctx context.Context, poll time.Duration, paths ...string) iter.Seq[struct{}] {
	return func(yield func(struct{}) bool) {
		events := notifier{wakeup: latest.NewWakeup()}
		defer events.close()
		for ctx.Err() == nil {
			events.follow(paths)
			if !yield(struct{}{}) {
				return
			}
			select {
			case <-ctx.Done():
			case <-time.After(poll):
			case <-events.wakeup:
				awaitQuiet(events.wakeup)
			}
		}
	}
}

func awaitQuiet(wakeup latest.Wakeup) {
	limit := time.After(longestBurst)
	for {
		select {
		case <-wakeup:
		case <-time.After(quiet):
			return
		case <-limit:
			return
		}
	}
}
