package listwatch

import (
	"context"
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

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
