package manager

import (
	"context"
	"time"

	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/store"
)

// stopGrace is how long the last writes may take once Run's context has ended.
const stopGrace = 500 * time.Millisecond

// save starts whatever call the store needs next.
func (l *loop) save() {
	var wanted *store.Pending
	if l.pending != nil && !l.pending.superseded {
		wanted = l.pending.Pending
	}
	l.saver.start(wanted, l.now)
	l.report.stored(l.saver.fault())
}

// finishCall acts on the result of a call to the store.
func (l *loop) finishCall() {
	l.readClock()
	switch stored := l.saver.finish(l.now); {
	case stored == nil:
	case !l.loaded:
		l.saver.settle(l.resume(*stored), l.now)
		l.saver.mustLoad = !l.loaded
	default:
		l.saver.mustLoad = false
		l.reconcileCertificate(*stored)
		l.reconcilePending(stored.Pending)
	}
}

// awaitSave gives the store its chance at a new certificate, so that a program which
// hears of that finds it in the files. The old one's expiry ends the wait.
func (l *loop) awaitSave(ctx context.Context) {
	var expiry <-chan time.Time
	if l.current != nil && !l.current.expired(l.now) {
		expiry = time.After(l.current.leaf.NotAfter.Sub(l.now))
	}
	for s := &l.saver; s.unsaved != nil && s.unsaved != s.triedEntry; {
		l.save()
		if s.call == nil || s.hangs() {
			return
		}
		select {
		case <-s.done():
			l.finishCall()
		case <-s.overdue():
		case <-expiry:
			return
		case <-ctx.Done():
			return
		}
	}
}

// watchStore returns a channel that says when to load the store, and one that is closed when the watch has ended.
func (l *loop) watchStore(ctx context.Context) (changes latest.Wakeup, ended chan struct{}) {
	ended = make(chan struct{})
	watched, ok := l.config.Store.(WatchedStore)
	if !ok {
		close(ended)
		return nil, ended
	}
	changes = latest.NewWakeup()
	go func() {
		defer close(ended)
		watched.Watch(ctx, changes.Send)
	}()
	return changes, ended
}

// drain lets the last writes finish. A store that hangs and takes no context keeps its goroutine.
func (l *loop) drain(watchEnded <-chan struct{}) {
	l.saver.shouldLoad = false
	for grace, working := time.After(stopGrace), l.loaded; working; {
		l.save()
		working = l.saver.call != nil && awaitClose(l.saver.done(), grace)
		if working {
			l.finishCall()
		}
	}
	if call := l.saver.call; call != nil {
		call.cancel()
		awaitClose(call.done, time.After(stopGrace))
	}
	awaitClose(watchEnded, time.After(stopGrace))
}

// awaitClose reports whether done was closed before the limit.
func awaitClose(done <-chan struct{}, limit <-chan time.Time) bool {
	select {
	case <-done:
		return true
	case <-limit:
		return false
	}
}
