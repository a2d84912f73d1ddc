package fake

import (
	"context"
	"maps"
	"slices"
	"strconv"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"
)

// historySize is the number of changes that a watch can always catch up on.
const historySize = 1000

type object[T any] interface {
	runtime.Object
	metav1.Object
	DeepCopy() T
}

type change[T any] struct {
	kind    watch.EventType
	object  T
	version int
}

// A table holds the objects of one resource. A stored object is never modified
// or handed out. Every method needs the lock.
type table[T object[T]] struct {
	lock      sync.Locker
	resource  schema.GroupResource
	fields    func(T) fields.Set
	blank     func() T
	objects   map[string]T
	version   int
	history   []change[T]
	forgotten int // the newest version that has left the history
	// watchers are filed under the name that they select, or under "".
	watchers map[string]map[*watcher[T]]bool
}

func newTable[T object[T]](lock sync.Locker, resource schema.GroupResource, fieldsOf func(T) fields.Set, blank func() T) *table[T] {
	return &table[T]{
		lock: lock, resource: resource, fields: fieldsOf, blank: blank, version: 1,
		objects: map[string]T{}, watchers: map[string]map[*watcher[T]]bool{},
	}
}

func (t *table[T]) get(name string) (T, error) {
	found, ok := t.objects[name]
	if !ok {
		return found, apierrors.NewNotFound(t.resource, name)
	}
	return found.DeepCopy(), nil
}

func (t *table[T]) all() []T { return t.matching(fields.Everything()) }

func (t *table[T]) matching(selector fields.Selector) (found []T) {
	var candidates []string
	if name, ok := selector.RequiresExactMatch("metadata.name"); ok {
		candidates = []string{name}
	} else {
		candidates = slices.Sorted(maps.Keys(t.objects))
	}
	for _, name := range candidates {
		if candidate, ok := t.objects[name]; ok && selector.Matches(t.fields(candidate)) {
			found = append(found, candidate.DeepCopy())
		}
	}
	return found
}

func (t *table[T]) list(options metav1.ListOptions) ([]T, metav1.ListMeta, error) {
	selector, err := t.selector(options)
	if err != nil {
		return nil, metav1.ListMeta{}, err
	}
	return t.matching(selector), metav1.ListMeta{ResourceVersion: strconv.Itoa(t.version)}, nil
}

func (t *table[T]) selector(options metav1.ListOptions) (fields.Selector, error) {
	selector, err := fields.ParseSelector(options.FieldSelector)
	if err != nil {
		return nil, apierrors.NewBadRequest(err.Error())
	}
	for _, requirement := range selector.Requirements() {
		if !t.fields(t.blank()).Has(requirement.Field) {
			return nil, apierrors.NewBadRequest("field label not supported: " + requirement.Field)
		}
	}
	return selector, nil
}

// put stores a copy of changed, and sets the resourceVersion of both.
func (t *table[T]) put(changed T) {
	kind := watch.Added
	if _, exists := t.objects[changed.GetName()]; exists {
		kind = watch.Modified
	}
	t.objects[changed.GetName()] = t.record(kind, changed)
}

func (t *table[T]) delete(name string) error {
	last, err := t.get(name)
	if err == nil {
		delete(t.objects, name)
		t.record(watch.Deleted, last)
	}
	return err
}

func (t *table[T]) record(kind watch.EventType, changed T) (stored T) {
	t.version++
	changed.SetResourceVersion(strconv.Itoa(t.version))
	latest := change[T]{kind, changed.DeepCopy(), t.version}
	if t.history = append(t.history, latest); len(t.history) > historySize {
		t.forgotten, t.history[0] = t.history[0].version, change[T]{}
		t.history = t.history[1:]
	}
	for _, name := range []string{"", changed.GetName()} {
		for w := range t.watchers[name] {
			w.offer(latest)
		}
	}
	return latest.object
}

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
