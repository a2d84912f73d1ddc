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
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/certrotor/certrotor/internal/chance"
	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/jitter"
)

const (
	// RequestTimeout bounds any request but a watch, and the start of a watch.
	RequestTimeout = 30 * time.Second
	// A watch lasts between one and two times this long.
	watchTimeout = 5 * time.Minute
	// A watch that ends sooner than this is renewed only after a back-off.
	healthyWatch = 5 * time.Second
	pageSize     = 250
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
		for failures := 0; ; {
			var err error
			if c.After == "" {
				err = c.list(ctx)
			}
			started := time.Now()
			if err == nil {
				err = c.watch(ctx)
			}
			if errors.Is(err, errStopped) || ctx.Err() != nil {
				return
			}
			failures++
			if time.Since(started) >= healthyWatch {
				failures = 0
			}
			outdated := apierrors.IsResourceExpired(err) || apierrors.IsGone(err)
			if err != nil && !outdated && !yield(Event[T]{}, err) {
				return
			}
			routine := (err == nil || outdated) && failures <= 1
			// The server may have been rebuilt, and would keep silent about a version from its
			// future. And client-go passes a broken connection off as a watch that ends at once.
			if err != nil || !routine {
				c.After = ""
			}
			if !routine && !wallclock.Sleep(ctx, max(jitter.APIBackoff().Delay(failures, chance.Fraction()), RetryAfter(err))) {
				return
			}
		}
	}
}

// RetryAfter returns the delay that the server asked for with err, up to ten minutes.
func RetryAfter(err error) time.Duration {
	seconds, _ := apierrors.SuggestsClientDelay(err)
	return time.Duration(min(max(seconds, 0), 600)) * time.Second
}

var errStopped = errors.New("the reader stopped")

type cursor[T Object, L List] struct {
	Stream[T, L]
	yield func(Event[T], error) bool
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

func (c *cursor[T, L]) list(ctx context.Context) error {
	options := metav1.ListOptions{FieldSelector: c.FieldSelector, LabelSelector: c.LabelSelector, Limit: pageSize}
	for {
		pageCtx, cancel := context.WithTimeout(ctx, RequestTimeout)
		page, err := c.API.List(pageCtx, options)
		cancel()
		if err == nil && options.Continue == "" {
			err = c.emit(Event[T]{Kind: Listing})
		}
		if err == nil {
			err = meta.EachListItem(page, func(item runtime.Object) error { return c.emitObject(Put, item) })
		}
		if err != nil {
			return err
		}
		if options.Continue = page.GetContinue(); options.Continue == "" {
			c.After = page.GetResourceVersion()
			return c.emit(Event[T]{Kind: Listed})
		}
	}
}

// watch returns nil when the server ends the watch.
func (c *cursor[T, L]) watch(ctx context.Context) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	silence := time.AfterFunc(RequestTimeout, func() { cancel(errors.New("the connection to the API server went silent")) })
	defer silence.Stop()

	timeout := watchTimeout + chance.UpTo(watchTimeout)
	watcher, err := c.API.Watch(ctx, metav1.ListOptions{
		FieldSelector: c.FieldSelector, LabelSelector: c.LabelSelector, ResourceVersion: c.After,
		AllowWatchBookmarks: true, TimeoutSeconds: new(int64(timeout.Seconds())),
	})
	if err != nil {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		return err
	}
	defer watcher.Stop()
	silence.Reset(timeout + RequestTimeout)
	for {
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case event, open := <-watcher.ResultChan():
			if !open {
				return context.Cause(ctx)
			}
			if err := c.handle(event); err != nil {
				return err
			}
		}
	}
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
