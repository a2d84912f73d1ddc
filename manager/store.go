package manager

import (
	"context"

	"github.com/certrotor/certrotor/store"
)

// A Store keeps a certificate across restarts. [store.Files] and [store.Memory] are Stores.
//
// A Manager makes one call at a time, and waits five seconds for it at most. It
// loads the Store again from time to time, and writes again what has been lost.
type Store interface {
	Load() (store.State, error)
	Save(store.Entry) error
	// SavePending with nil removes the pending request.
	SavePending(*store.Pending) error
}

// A ContextStore is a [Store] across a network. A Manager uses these methods in
// place of the plain ones, and first loads it in Run, since New sends nothing.
type ContextStore interface {
	LoadContext(context.Context) (store.State, error)
	SaveContext(context.Context, store.Entry) error
	SavePendingContext(context.Context, *store.Pending) error
}

// A WatchedStore is a [Store] that says when to load it, and so is not polled.
//
// Replicas can share one if its writes fail with [store.ErrConflict] once
// another has written. Each then takes up the other's request and certificate.
type WatchedStore interface {
	// Watch calls changed whenever Load may give something new, until ctx ends.
	Watch(ctx context.Context, changed func())
}

type withoutContext struct{ Store }

func (s withoutContext) LoadContext(context.Context) (store.State, error) { return s.Load() }

func (s withoutContext) SaveContext(_ context.Context, entry store.Entry) error { return s.Save(entry) }

func (s withoutContext) SavePendingContext(_ context.Context, pending *store.Pending) error {
	return s.SavePending(pending)
}
