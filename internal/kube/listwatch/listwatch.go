// Package listwatch follows API objects: list, watch, and list again when the
// watch cannot go on. It stands in for client-go's informers, which keep whole
// objects, pull in every API type, and ignore cancellation while they back off.
package listwatch

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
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
