// Package filewatch says when files may have changed. File events are only a
// wake-up: the caller reads the content and decides.
package filewatch

import (
	"context"
	"iter"
	"path/filepath"
	"time"

	"github.com/fsnotify/fsnotify"
)

const (
	// DefaultPoll covers what events miss: a folder that is made again, a
	// network mount, an exhausted inotify limit.
	DefaultPoll = 5 * time.Second
	// settle lets a burst of events, such as a write in place, pass as one.
	settle = 20 * time.Millisecond
)

// Wakeups yields once at the start, then after each event near the paths and at
// each poll, until ctx ends.
func Wakeups(ctx context.Context, poll time.Duration, paths ...string) iter.Seq[struct{}] {
	return func(yield func(struct{}) bool) {
		var events <-chan fsnotify.Event
		var overflows <-chan error
		watcher, err := fsnotify.NewWatcher()
		if err == nil {
			defer func() { _ = watcher.Close() }()
			events, overflows = watcher.Events, watcher.Errors
		}
		for {
			if watcher != nil {
				watchFolders(watcher, paths)
			}
			if !yield(struct{}{}) {
				return
			}
			for timer, settling := time.After(poll), false; timer != nil; {
				select {
				case <-ctx.Done():
					return
				case <-timer:
					timer = nil
					continue
				case <-events:
				case <-overflows:
				}
				if !settling {
					timer, settling = time.After(settle), true
				}
			}
		}
	}
}

// watchFolders watches folders and not files, which a rename would replace.
// The poll stands in for a watch that cannot be added.
func watchFolders(watcher *fsnotify.Watcher, paths []string) {
	for _, path := range paths {
		_ = watcher.Add(filepath.Dir(path))
		if target, err := filepath.EvalSymlinks(path); err == nil {
			_ = watcher.Add(filepath.Dir(target))
		}
	}
}
