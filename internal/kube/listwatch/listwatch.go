// Package listwatch follows API objects: list, watch, and list again when the
// watch cannot go on. It stands in for client-go's informers, which keep whole
// objects, pull in every API type, and ignore cancellation while they back off.
package listwatch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/internal/wallclock"
)

const (
	// RequestTimeout bounds any request but a watch, and the start of a watch.
	RequestTimeout = 30 * time.Second
	// A watch that ends sooner than this is renewed only after a back-off, unless it
	// brought news: an overloaded server drops watches, and a list would load it more.
	healthyWatch = 5 * time.Second
	maxTries     = 6
)

// An Object is a pointer to an API object.
type Object interface {
	runtime.Object
	GetName() string
	GetResourceVersion() string
}

// A List is a pointer to a list of API objects.
type List interface {
	runtime.Object
	metav1.ListInterface
}

// API is the part of a generated client that a Stream needs.
type API[L List] interface {
	List(context.Context, metav1.ListOptions) (L, error)
	Watch(context.Context, metav1.ListOptions) (watch.Interface, error)
}

// A Kind says what an Event means.
type Kind int

const (
	// Listing starts a list: what is not Put again before Listed is gone.
	Listing Kind = iota
	// Listed ends a list.
	Listed
	// Put is an object that exists, new or changed.
	Put
	// Deleted is an object in its last state.
	Deleted
	// Current says that a watch is open, so the events so far describe the present.
	Current
	// Interrupted follows Current when that watch ends. Changes go unseen until the next Current.
	Interrupted
)

// An Event has an Object if its Kind is Put or Deleted. A listed object shares
// its memory with a whole page, so copy what you keep.
type Event[T Object] struct {
	Kind   Kind
	Object T
}

// A Stream names the objects to follow.
type Stream[T Object, L List] struct {
	API           API[L]
	FieldSelector string
	LabelSelector string
	// After, if set, is a resourceVersion to watch from, which saves the first list.
	After string
	// Resume saves the list after a watch that a busy server has turned away. The
	// watch is tried again from where it was, and only Current ends that error.
	Resume bool
}

// Events yields events until ctx ends. It yields errors too; if the caller goes
// on, it backs off and lists again. A closed or outdated watch is no error.
func (s Stream[T, L]) Events(ctx context.Context) iter.Seq2[Event[T], error] {
	return func(yield func(Event[T], error) bool) {
		c := cursor[T, L]{Stream: s, yield: yield}
		var backoff retry.Counter
		for {
			var err error
			settle := settleTime
			if c.After == "" {
				c.watched = false
				settle, err = c.list(ctx)
			}
			from := c.After
			var lasted time.Duration
			if err == nil {
				lasted, err = c.watch(ctx, settle)
			}
			if errors.Is(err, errStopped) || ctx.Err() != nil {
				return
			}
			if err != nil && !isOutdated(err) && !yield(Event[T]{}, err) {
				return
			}
			healthy := lasted >= healthyWatch || err == nil && c.After != from
			if healthy {
				backoff.Reset()
			}
			routine := (err == nil || isOutdated(err)) && backoff.Failures() == 0
			var delay time.Duration
			if !healthy || !routine {
				delay = backoff.FailAfter(retry.After(err))
			}
			// The server may have been rebuilt, and would keep silent about a version from its
			// future. So a 503 keeps the version only if no watch has ended since it was read.
			// And client-go passes a broken connection off as a watch that ends at once.
			refused := apierrors.IsTooManyRequests(err) || retry.IsBusy(err) && !c.watched
			if resume := s.Resume && refused; !resume && (err != nil || !routine) {
				c.After = ""
			}
			if !routine {
				wallclock.Sleep(ctx, delay)
			}
			if ctx.Err() != nil {
				return
			}
		}
	}
}

func isOutdated(err error) bool { return apierrors.IsResourceExpired(err) || apierrors.IsGone(err) }

var errStopped = errors.New("the reader stopped")

type cursor[T Object, L List] struct {
	Stream[T, L]
	yield func(Event[T], error) bool
	// paged is set once a list has taken several pages, and so is costly to repeat.
	paged bool
	// watched is set once a watch has opened since the last list.
	watched bool
}

func (c *cursor[T, L]) emit(event Event[T]) error {
	if !c.yield(event, nil) {
		return errStopped
	}
	return nil
}

func (c *cursor[T, L]) emitObject(kind Kind, object runtime.Object) error {
	typed, ok := object.(T)
	if !ok {
		return fmt.Errorf("the API sent a %T in place of a %T", object, typed)
	}
	return c.emit(Event[T]{Kind: kind, Object: typed})
}

// persist tries call again, a few times, where its failure would throw the pages of a list away.
func (c *cursor[T, L]) persist(ctx context.Context, call func() error) error {
	return retry.Loop{Tries: maxTries, If: func(err error) bool {
		return c.paged && !isOutdated(err) && !apierrors.IsUnauthorized(err) && !apierrors.IsForbidden(err)
	}}.Do(ctx, call)
}

// ByName returns the field selector for one object.
func ByName(name string) string { return fields.OneTermEqualSelector("metadata.name", name).String() }

// One follows a stream whose selector is from [ByName]. It yields each state of
// the object, nil when it does not exist, and errors as [Stream.Events] does.
// A state follows each error that has passed, even if it is the one from before.
func (s Stream[T, L]) One(ctx context.Context) iter.Seq2[T, error] {
	s.Resume = true
	return func(yield func(T, error) bool) {
		var absent, last T
		// With After, the state is not known until the first change.
		var known, found, failed bool
		state := func(object T) bool {
			last, known, failed = object, true, false
			return yield(object, nil)
		}
		for event, err := range s.Events(ctx) {
			more := true
			switch {
			case err != nil:
				failed = true
				more = yield(absent, err)
			case event.Kind == Listing:
				found = false
			case event.Kind == Current && failed && known:
				more = state(last)
			case event.Kind == Current || event.Kind == Interrupted:
			case event.Kind != Listed && ByName(event.Object.GetName()) != s.FieldSelector:
				// client-go's fake clientset ignores field selectors.
			case event.Kind == Put:
				found = true
				more = state(event.Object)
			case event.Kind == Deleted || !found:
				more = state(absent)
			}
			if !more {
				return
			}
		}
	}
}

// The API pages by count, and anyone who can create an object chooses its size.
// So the count follows the sizes seen, and a page that is still too large is cut off.
const (
	firstCount = 50
	maxCount   = 250
	pageBytes  = 512 << 10
	// maxPageBytes has room for any one object: the API server takes no body above 3 MiB.
	maxPageBytes = 4 << 20
	// An object that grew by patches, or in JSON, can be larger still.
	maxObjectBytes = 32 << 20
)

// A boundedAPI can give up on a page, as a kube.Resource can. Any other API gets pages of firstCount.
type boundedAPI[L List] interface {
	ListWithin(ctx context.Context, options metav1.ListOptions, maxBytes int) (page L, size int, err error)
}

// list returns how long the next watch needs to catch up: a list shows the moment of its first page.
func (c *cursor[T, L]) list(ctx context.Context) (settle time.Duration, err error) {
	options := metav1.ListOptions{FieldSelector: c.FieldSelector, LabelSelector: c.LabelSelector, Limit: firstCount}
	started := time.Now()
	for c.paged = false; ; c.paged = true {
		var page L
		err := c.persist(ctx, func() (err error) {
			page, err = c.page(ctx, &options)
			return err
		})
		if err == nil && !c.paged {
			err = c.emit(Event[T]{Kind: Listing})
		}
		if err == nil {
			err = meta.EachListItem(page, func(item runtime.Object) error { return c.emitObject(Put, item) })
		}
		if err != nil {
			return 0, err
		}
		options.Continue = page.GetContinue()
		if options.Continue == "" {
			c.After = page.GetResourceVersion()
			break
		}
	}
	if time.Since(started) > settleTime {
		settle = settleTime
	}
	return settle, c.emit(Event[T]{Kind: Listed})
}

// page reads one page, and sets the count for the next.
func (c *cursor[T, L]) page(ctx context.Context, options *metav1.ListOptions) (L, error) {
	ctx, cancel := context.WithTimeout(ctx, RequestTimeout)
	defer cancel()
	api, bounded := c.API.(boundedAPI[L])
	if !bounded {
		return c.API.List(ctx, *options)
	}
	for {
		count, maxBytes := options.Limit, maxPageBytes
		if count == 1 {
			maxBytes = maxObjectBytes
		}
		page, size, err := api.ListWithin(ctx, *options, maxBytes)
		if err != nil {
			return page, err
		}
		options.Limit = max(1, min(count*pageBytes/int64(size+1), 2*count, maxCount))
		switch {
		case size <= maxBytes:
			return page, nil
		case count == 1:
			return page, fmt.Errorf("the API server sent more than %d MiB for one object", maxObjectBytes>>20)
		}
	}
}

// Each lists the objects once, and opens no watch. If the list must start again, visit sees an object twice.
func (s Stream[T, L]) Each(ctx context.Context, visit func(T)) error {
	for event, err := range s.Events(ctx) {
		switch {
		case err != nil || event.Kind == Listed:
			return err
		case event.Kind == Put:
			visit(event.Object)
		}
	}
	return ctx.Err()
}

const (
	// A watch lasts between one and two times this long.
	watchTimeout = 5 * time.Minute
	// The server accepts a watch first, and only then sends what was missed, or a 410.
	settleTime = 200 * time.Millisecond
)

// watch returns how long it was open, and nil if the server ended it. It is Current once it has been open for settle.
func (c *cursor[T, L]) watch(ctx context.Context, settle time.Duration) (time.Duration, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	silence := time.AfterFunc(RequestTimeout, func() { cancel(errors.New("the connection to the API server went silent")) })
	defer silence.Stop()

	timeout := watchTimeout + retry.UpTo(watchTimeout)
	var watcher watch.Interface
	err := c.persist(ctx, func() (err error) {
		silence.Reset(RequestTimeout)
		defer silence.Stop()
		watcher, err = c.API.Watch(ctx, metav1.ListOptions{
			FieldSelector: c.FieldSelector, LabelSelector: c.LabelSelector, ResourceVersion: c.After,
			AllowWatchBookmarks: true, TimeoutSeconds: new(int64(timeout.Seconds())),
		})
		if err != nil {
			settle = settleTime
		}
		return err
	})
	if err != nil {
		if ctx.Err() != nil {
			return 0, context.Cause(ctx)
		}
		return 0, err
	}
	defer watcher.Stop()
	opened := time.Now()
	c.watched = true
	silence.Reset(timeout + RequestTimeout)
	wasCurrent, err := c.relay(ctx, watcher, time.After(settle))
	if wasCurrent && !errors.Is(err, errStopped) {
		err = cmp.Or(c.emit(Event[T]{Kind: Interrupted}), err)
	}
	return time.Since(opened), err
}

func (c *cursor[T, L]) relay(ctx context.Context, watcher watch.Interface, settled <-chan time.Time) (wasCurrent bool, err error) {
	for err == nil {
		select {
		case <-ctx.Done():
			return wasCurrent, context.Cause(ctx)
		case <-settled:
			wasCurrent, err = true, c.emit(Event[T]{Kind: Current})
		case event, open := <-watcher.ResultChan():
			if !open {
				return wasCurrent, context.Cause(ctx)
			}
			err = c.handle(event)
		}
	}
	return wasCurrent, err
}

func (c *cursor[T, L]) handle(event watch.Event) error {
	if event.Type == watch.Error {
		return apierrors.FromObject(event.Object)
	}
	if object, ok := event.Object.(T); ok {
		c.After = object.GetResourceVersion()
	}
	switch event.Type {
	case watch.Bookmark:
		return nil
	case watch.Deleted:
		return c.emitObject(Deleted, event.Object)
	default:
		return c.emitObject(Put, event.Object)
	}
}
