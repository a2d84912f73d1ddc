package listwatch

import (
	"cmp"
	"context"
	"errors"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/certrotor/certrotor/internal/retry"
)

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
