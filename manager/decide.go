package manager

import (
	"slices"
	"time"

	"github.com/certrotor/certrotor/internal/names"
)

// facts are all that a decision rests on, besides the time.
type facts struct {
	current *certificate
	// wanted is nil without a template.
	wanted names.Set
	// loaded means that the store has been read.
	loaded    bool
	hasClient bool
	forced    bool
	rejected  bool
	// resumable means that a request for the wanted names may be waiting in the cluster.
	resumable bool
	// lastAsked is the names of the latest request, in this run or an earlier one.
	lastAsked names.Set
	pace      pace
}

// A decision is to request now, or to wait: until a time if it has one, else for an event.
type decision struct {
	state  State
	reason Reason
	until  time.Time
}

func decide(f facts, now time.Time) decision {
	reason := f.need(now)
	switch {
	case !f.loaded:
		return decision{state: Loading, reason: reason}
	case f.wanted == nil:
		if reason == "" {
			return decision{NoTemplate, reason, f.current.due}
		}
		return decision{state: NoTemplate, reason: reason}
	case reason == "":
		return decision{Idle, reason, f.current.due}
	case !f.hasClient:
		return decision{state: NoClient, reason: reason}
	}
	if until := f.pace.retryAt(reason, f.wanted); now.Before(until) {
		return decision{BackingOff, reason, until}
	}
	if until := f.pace.nextChange(); f.isChange() && now.Before(until) {
		return decision{Throttled, reason, until}
	}
	return decision{state: Requesting, reason: reason}
}

func (f facts) need(now time.Time) Reason {
	switch c := f.current; {
	case c == nil:
		return Missing
	case c.expired(now):
		return Expired
	case startsInFuture(c.leaf, now):
		return NotYetValid
	case c.shared:
		return Bootstrapped
	case f.rejected:
		return Rejected
	case c.outdated || f.wanted != nil && !c.wasRequested(f.wanted):
		return Changed
	case f.forced:
		return Forced
	case !now.Before(c.due):
		return Due
	case len(c.lacking) > 0:
		return Incomplete
	case f.resumable:
		return Resumed
	}
	return ""
}

// isChange reports whether a request now would be for other names than the last.
func (f facts) isChange() bool { return f.lastAsked != nil && !slices.Equal(f.lastAsked, f.wanted) }
