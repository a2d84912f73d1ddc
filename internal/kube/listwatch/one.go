package listwatch

import (
	"context"
	"iter"

	"k8s.io/apimachinery/pkg/fields"
)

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
