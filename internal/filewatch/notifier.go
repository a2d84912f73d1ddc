package filewatch

import (
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/fsnotify/fsnotify"

	"github.com/certrotor/certrotor/internal/latest"
)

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
