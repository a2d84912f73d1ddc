// Package latest hands the newest value of something to any number of readers.
package latest

import (
	"context"
	"iter"
	"reflect"
	"sync"
	"sync/atomic"
)

// A Value is a pointer that is read without waiting. The zero Value holds nil.
type Value[T any] struct {
	pointer atomic.Pointer[T]
	mu      sync.Mutex
	changed chan struct{}
}

// Load returns the value, which the caller must not modify.
func (v *Value[T]) Load() *T { return v.pointer.Load() }

// Store replaces the value, and tells the readers unless it is the same pointer.
func (v *Value[T]) Store(value *T) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.pointer.Swap(value) != value && v.changed != nil {
		close(v.changed)
		v.changed = nil
	}
}

// Changed returns a channel that is closed at the next change. A reader that
// calls it before Load misses nothing.
func (v *Value[T]) Changed() <-chan struct{} {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.changed == nil {
		v.changed = make(chan struct{})
	}
	return v.changed
}

// Wait returns the value as soon as it is not nil.
func (v *Value[T]) Wait(ctx context.Context) (*T, error) {
	for range Changes(ctx, v.Changed) {
		if value := v.Load(); value != nil {
			return value, nil
		}
	}
	return nil, ctx.Err()
}

// Changes yields once, and again after each change that a source announces, until ctx ends.
// It misses none that comes during the loop's body. A source may return a nil channel.
func Changes(ctx context.Context, sources ...func() <-chan struct{}) iter.Seq[struct{}] {
	return func(yield func(struct{}) bool) {
		for {
			cases := []reflect.SelectCase{{Dir: reflect.SelectRecv, Chan: reflect.ValueOf(ctx.Done())}}
			for _, changed := range sources {
				cases = append(cases, reflect.SelectCase{Dir: reflect.SelectRecv, Chan: reflect.ValueOf(changed())})
			}
			if !yield(struct{}{}) {
				return
			}
			if reflect.Select(cases); ctx.Err() != nil {
				return
			}
		}
	}
}

// Await waits until done is closed or ctx has ended, and reports whether done is closed.
func Await(ctx context.Context, done <-chan struct{}) bool {
	select {
	case <-done:
	case <-ctx.Done():
	}
	select {
	case <-done:
		return true
	default:
		return false
	}
}

// A Signal tells any number of readers that something has changed. The zero Signal is ready for use.
type Signal struct{ value Value[int] }

// Send never waits.
func (s *Signal) Send() { s.value.Store(new(int)) }

// Changed returns a channel that is closed at the next Send.
func (s *Signal) Changed() <-chan struct{} { return s.value.Changed() }

// A Wakeup tells one goroutine to look again. Calls that it has not seen yet merge into one.
type Wakeup chan struct{}

// NewWakeup returns a Wakeup that has not been sent.
func NewWakeup() Wakeup { return make(Wakeup, 1) }

// Send never waits.
func (w Wakeup) Send() {
	select {
	case w <- struct{}{}:
	default:
	}
}
