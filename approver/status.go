package approver

import (
	"errors"
	"maps"
	"sync"
	"time"
)

// Status is a snapshot of an [Approver]. Its maps have a key for every reason,
// such as NameNotAllowed or NodeNotFound, and belong to the caller.
type Status struct {
	// Err says why nothing is being judged. It is nil when the approver is ready.
	Err error
	// Nodes is the number of Nodes in the cluster.
	Nodes int
	// Pending is the number of requests that nobody has decided, and
	// OldestPending is when the oldest was created, or zero.
	Pending       int
	OldestPending time.Time
	// Waiting counts the pending requests whose last verdict is to wait.
	Waiting map[string]int

	// Approvals and Denials count the verdicts that this approver wrote, or
	// withheld under DryRun or NeverDeny.
	Approvals uint64
	Denials   map[string]uint64
	// Waits counts each time that a request began to wait, or to wait for something else.
	Waits map[string]uint64
	// WriteFailures counts failed writes of a verdict. Losing to another replica is not one.
	WriteFailures uint64
}

// A ledger is the part of the loop's state that other goroutines may read.
type ledger struct {
	mu      sync.Mutex
	totals  Status
	pending map[*request]entry
}

type entry struct {
	created    time.Time
	waitingFor reason
}

func newLedger() *ledger {
	l := &ledger{totals: Status{Denials: zeros[uint64](denialReasons()), Waits: zeros[uint64](waitReasons())}}
	l.stop()
	return l
}

func zeros[N int | uint64](reasons []reason) map[string]N {
	counts := make(map[string]N, len(reasons))
	for _, why := range reasons {
		counts[string(why)] = 0
	}
	return counts
}

func (l *ledger) locked(change func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	change()
}

func (l *ledger) stop() {
	l.setCluster(0, errors.New("the approver is not running"))
	l.locked(func() { l.pending = map[*request]entry{} })
}

func (l *ledger) setCluster(nodes int, err error) {
	l.locked(func() { l.totals.Nodes, l.totals.Err = nodes, err })
}

func (l *ledger) open(r *request) {
	l.locked(func() { l.pending[r] = entry{created: r.object.CreationTimestamp.Time} })
}

func (l *ledger) close(r *request) { l.locked(func() { delete(l.pending, r) }) }

func (l *ledger) countWriteFailure() { l.locked(func() { l.totals.WriteFailures++ }) }

func (l *ledger) count(r *request, v *verdict) {
	l.mu.Lock()
	defer l.mu.Unlock()
	var waitingFor reason
	switch v.action {
	case approve:
		l.totals.Approvals++
	case deny:
		l.totals.Denials[string(v.reason)]++
	case wait:
		l.totals.Waits[string(v.reason)]++
		waitingFor = v.reason
	}
	if e, open := l.pending[r]; open {
		l.pending[r] = entry{e.created, waitingFor}
	}
}

func (l *ledger) snapshot() Status {
	l.mu.Lock()
	defer l.mu.Unlock()
	status := l.totals
	status.Denials, status.Waits = maps.Clone(status.Denials), maps.Clone(status.Waits)
	status.Pending, status.Waiting = len(l.pending), zeros[int](waitReasons())
	for _, e := range l.pending {
		if status.OldestPending.IsZero() || e.created.Before(status.OldestPending) {
			status.OldestPending = e.created
		}
		if e.waitingFor != "" {
			status.Waiting[string(e.waitingFor)]++
		}
	}
	return status
}
