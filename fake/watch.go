package fake

import (
	"context"
	"strconv"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/watch"
)

// watchBuffer is how far a reader may fall behind before its watch is closed, as on a real server.
const watchBuffer = 256

type watcher[T object[T]] struct {
	table    *table[T]
	name     string
	selector fields.Selector
	events   chan watch.Event
	timeout  *time.Timer
	release  func() bool
}

func (t *table[T]) watch(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
	selector, err := t.selector(options)
	if err != nil {
		return nil, err
	}
	var missed []change[T]
	after, _ := strconv.Atoi(options.ResourceVersion)
	switch {
	case after == 0:
		for _, existing := range t.matching(selector) {
			missed = append(missed, change[T]{kind: watch.Added, object: existing})
		}
	case after < t.forgotten:
		gone := watch.NewFakeWithChanSize(1, false)
		gone.Error(&apierrors.NewResourceExpired("too old resource version: " + options.ResourceVersion).ErrStatus)
		gone.Stop()
		return gone, nil
	case after < t.version:
		missed = t.history[len(t.history)-(t.version-after):]
	}

	w := &watcher[T]{table: t, selector: selector, events: make(chan watch.Event, len(missed)+watchBuffer)}
	w.name, _ = selector.RequiresExactMatch("metadata.name")
	if t.watchers[w.name] == nil {
		t.watchers[w.name] = map[*watcher[T]]bool{}
	}
	t.watchers[w.name][w] = true
	w.release = context.AfterFunc(ctx, w.Stop)
	if options.TimeoutSeconds != nil {
		w.timeout = time.AfterFunc(time.Duration(*options.TimeoutSeconds)*time.Second, func() { w.expire(options.AllowWatchBookmarks) })
	}
	for _, c := range missed {
		w.offer(c)
	}
	return w, nil
}

func (t *table[T]) closeWatches() {
	for _, watchers := range t.watchers {
		for w := range watchers {
			w.close()
		}
	}
}

func (t *table[T]) expireWatches() {
	t.closeWatches()
	t.version++
	t.history, t.forgotten = nil, t.version
}

func (w *watcher[T]) ResultChan() <-chan watch.Event { return w.events }

func (w *watcher[T]) Stop() {
	w.table.lock.Lock()
	defer w.table.lock.Unlock()
	w.close()
}

func (w *watcher[T]) expire(withBookmark bool) {
	w.table.lock.Lock()
	defer w.table.lock.Unlock()
	if withBookmark && w.isOpen() {
		bookmark := w.table.blank()
		bookmark.SetResourceVersion(strconv.Itoa(w.table.version))
		w.send(watch.Event{Type: watch.Bookmark, Object: bookmark})
	}
	w.close()
}

// The methods below need the lock.

func (w *watcher[T]) isOpen() bool { return w.table.watchers[w.name][w] }

func (w *watcher[T]) offer(c change[T]) {
	if w.selector.Matches(w.table.fields(c.object)) {
		w.send(watch.Event{Type: c.kind, Object: c.object.DeepCopy()})
	}
}

func (w *watcher[T]) send(event watch.Event) {
	select {
	case w.events <- event:
	default:
		w.close()
	}
}

func (w *watcher[T]) close() {
	if !w.isOpen() {
		return
	}
	if delete(w.table.watchers[w.name], w); len(w.table.watchers[w.name]) == 0 {
		delete(w.table.watchers, w.name)
	}
	if w.release(); w.timeout != nil {
		w.timeout.Stop()
	}
	close(w.events)
}
