package fake

import (
	"maps"
	"slices"
	"strconv"
	"sync"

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
