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
	maxRetries   = 5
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
				settle, err = c.list(ctx)
			}
			started, from := time.Now(), c.After
			if err == nil {
				err = c.watch(ctx, settle)
			}
			if errors.Is(err, errStopped) || ctx.Err() != nil {
				return
			}
			if err != nil && !isOutdated(err) {
				more := yield(Event[T]{}, err)
				if !more {
					return
				}
			}
			healthy := time.Since(started) >= healthyWatch || err == nil && c.After != from
			if healthy {
				backoff.Reset()
			}
			routine := (err == nil || isOutdated(err)) && backoff.Failures() == 0
			var delay time.Duration
			if !healthy || !routine {
				delay = backoff.Fail()
			}
			// The server may have been rebuilt, and would keep silent about a version from its
			// future. And client-go passes a broken connection off as a watch that ends at once.
			if err != nil || !routine {
				c.After = ""
			}
			if !routine {
				wallclock.Sleep(ctx, max(delay, RetryAfter(err)))
			}
			if ctx.Err() != nil {
				return
			}
		}
	}
}

func isOutdated(err error) bool { return apierrors.IsResourceExpired(err) || apierrors.IsGone(err) }

// RetryAfter returns the delay that the server asked for with err, up to ten minutes.
func RetryAfter(err error) time.Duration {
	seconds, _ := apierrors.SuggestsClientDelay(err)
	return time.Duration(min(max(seconds, 0), 600)) * time.Second
}

var errStopped = errors.New("the reader stopped")

type cursor[T Object, L List] struct {
	Stream[T, L]
	yield func(Event[T], error) bool
	// paged is set once a list has taken several pages, and so is costly to repeat.
	paged bool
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
	var backoff retry.Counter
	for {
		err := call()
		final := isOutdated(err) || apierrors.IsUnauthorized(err) || apierrors.IsForbidden(err)
		if err == nil || final || !c.paged || backoff.Failures() == maxRetries {
			return err
		}
		wallclock.Sleep(ctx, max(backoff.Fail(), RetryAfter(err)))
		if ctx.Err() != nil {
			return err
		}
	}
}
