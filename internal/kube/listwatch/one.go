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
func (s Stream[T, L]) One(ctx context.Context) iter.Seq2[T, error] {
	return func(yield func(T, error) bool) {
		var absent T
		found := false
		for event, err := range s.Events(ctx) {
			more := true
			switch {
			case err != nil:
				more = yield(absent, err)
			case event.Kind == Listing:
				found = false
			case event.Kind == Current || event.Kind == Interrupted:
			case event.Kind != Listed && ByName(event.Object.GetName()) != s.FieldSelector:
				// client-go's fake clientset ignores field selectors.
			case event.Kind == Put:
				found = true
				more = yield(event.Object, nil)
			case event.Kind == Deleted || !found:
				more = yield(absent, nil)
			}
			if !more {
				return
			}
		}
	}
}
