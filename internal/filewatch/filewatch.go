// Package filewatch says when files may have changed. File events are only a
// wake-up: the caller reads the content and decides.
package filewatch

import (
	"context"
	"iter"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/fsnotify/fsnotify"

	"github.com/certrotor/certrotor/internal/disk"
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

// A notifier turns the file events that matter into wake-ups. It ignores its
// own failures, for which the poll stands in.
type notifier struct {
	wakeup  latest.Wakeup
	watcher *fsnotify.Watcher
	entries atomic.Pointer[[]string]
	relay   sync.WaitGroup
}

// follow moves the watches to where the paths lead now.
func (n *notifier) follow(paths []string) {
	entries := routes(paths)
	n.entries.Store(&entries)
	if n.watcher == nil {
		watcher, err := fsnotify.NewWatcher()
		if err != nil {
			return
		}
		n.watcher = watcher
		// On Windows, Add waits for ever unless something else drains the events.
		n.relay.Go(n.relayEvents)
	}
	var wanted []string
	for _, entry := range entries {
		// The folder sees a rename. The file sees a write through a bind mount or a hard link.
		wanted = append(wanted, filepath.Dir(entry))
		if isRegular(entry) {
			wanted = append(wanted, entry)
		}
	}
	for _, watched := range n.watcher.WatchList() {
		if !slices.Contains(wanted, watched) {
			_ = n.watcher.Remove(watched)
		}
	}
	for _, path := range wanted {
		_ = n.watcher.Add(path)
	}
	if !slices.Equal(entries, routes(paths)) {
		n.wakeup.Send()
	}
}

func (n *notifier) relayEvents() {
	for {
		select {
		case event, open := <-n.watcher.Events:
			if !open {
				return
			}
			if n.matters(filepath.Clean(event.Name)) {
				n.wakeup.Send()
			}
		case _, open := <-n.watcher.Errors:
			if !open {
				return
			}
			n.wakeup.Send()
		}
	}
}

// matters ignores case, as some file systems do.
func (n *notifier) matters(name string) bool {
	return slices.ContainsFunc(*n.entries.Load(), func(entry string) bool {
		return strings.EqualFold(name, entry) || strings.EqualFold(name, filepath.Dir(entry))
	})
}

func (n *notifier) close() {
	if n.watcher != nil {
		_ = n.watcher.Close()
		n.relay.Wait()
	}
}

func routes(paths []string) (entries []string) {
	for _, path := range paths {
		if absolute, err := filepath.Abs(path); err == nil {
			entries = append(entries, disk.Route(absolute)...)
		}
	}
	return entries
}

func isRegular(path string) bool {
	info, err := os.Lstat(path)
	return err == nil && info.Mode().IsRegular()
}
