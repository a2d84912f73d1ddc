package health_test

import (
	"errors"
	"fmt"

	"github.com/certrotor/certrotor/health"
)

// A failing hook holds up a single run, but not readiness.
func Example() {
	conditions := health.Conditions{
		health.Check(health.Valid, health.Readiness, "Expired", nil),
		health.Check(health.HooksRun, health.Completion, "HookFailed", errors.New("the hook failed")),
	}
	fmt.Println(conditions.Err(health.Readiness))
	fmt.Println(conditions.Err(health.Completion))
	// Output:
	// <nil>
	// the hook failed
}
