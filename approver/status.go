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
	// Nodes and Pins are the numbers of Nodes and of pinned hosts in the cluster.
	Nodes, Pins int
	// Clones is the number of pinned hosts whose key a second machine has used.
	Clones int
	// Pending is the number of requests that nobody has decided, and
	// OldestPending is when the oldest was created, or zero.
	Pending       int
	OldestPending time.Time
	// Waiting counts the pending requests whose last verdict is to wait.
	Waiting map[string]int

	// Approvals, of serving requests or those to a custom signer, ClientApprovals and Denials count the
	// verdicts that this approver wrote, or withheld under DryRun or NeverDeny.
	Approvals       uint64
	ClientApprovals map[string]uint64
	Denials         map[string]uint64
	// FirstUses counts, in the same way, the hosts that it pinned.
	FirstUses uint64
	// Waits counts each time that a request began to wait, or to wait for something else.
	Waits map[string]uint64
	// WriteFailures counts failed writes of a verdict or to a pin. Losing to another replica is not one.
	WriteFailures uint64
}

// stats is the part of the loop's state that other goroutines may read.
type stats struct {
	mu      sync.Mutex
	totals  Status
	pending map[*request]pendingEntry
}

type pendingEntry struct {
	created    time.Time
	waitingFor reason
}

func newStats(withHosts bool) *stats {
	s := &stats{totals: Status{
		ClientApprovals: zeros[uint64](reasonsFor(approve, withHosts)), Denials: zeros[uint64](reasonsFor(deny, withHosts)),
		Waits: zeros[uint64](reasonsFor(wait, withHosts)), Waiting: zeros[int](reasonsFor(wait, withHosts)),
	}}
	s.stop()
	return s
}

func zeros[N int | uint64](reasons []reason) map[string]N {
	counts := make(map[string]N, len(reasons))
	for _, why := range reasons {
		counts[string(why)] = 0
	}
	return counts
}

func (s *stats) locked(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
}

func (s *stats) stop() {
	s.setCluster(0, 0, 0, errors.New("the approver is not running"))
	s.locked(func() { s.pending = map[*request]pendingEntry{} })
}

func (s *stats) setCluster(nodes, pins, clones int, err error) {
	s.locked(func() { s.totals.Nodes, s.totals.Pins, s.totals.Clones, s.totals.Err = nodes, pins, clones, err })
}

func (s *stats) open(r *request) {
	s.locked(func() { s.pending[r] = pendingEntry{created: r.object.CreationTimestamp.Time} })
}

func (s *stats) close(r *request) { s.locked(func() { delete(s.pending, r) }) }

func (s *stats) countWriteFailure() { s.locked(func() { s.totals.WriteFailures++ }) }

func (s *stats) count(r *request, v *verdict) {
	s.mu.Lock()
	defer s.mu.Unlock()
	var waitingFor reason
	switch {
	case v.action == approve && r.host == nil:
		s.totals.Approvals++
	case v.action == approve:
		s.totals.ClientApprovals[string(v.reason)]++
	case v.action == pinKey:
		s.totals.FirstUses++
	case v.action == deny:
		s.totals.Denials[string(v.reason)]++
	case v.action == wait:
		s.totals.Waits[string(v.reason)]++
		waitingFor = v.reason
	}
	if e, open := s.pending[r]; open {
		s.pending[r] = pendingEntry{e.created, waitingFor}
	}
}

func (s *stats) snapshot() Status {
	s.mu.Lock()
	defer s.mu.Unlock()
	status := s.totals
	status.Denials, status.Waits = maps.Clone(status.Denials), maps.Clone(status.Waits)
	status.ClientApprovals, status.Waiting = maps.Clone(status.ClientApprovals), maps.Clone(status.Waiting)
	status.Pending, status.Err = len(s.pending), unlessRoutine(status.Err)
	for _, e := range s.pending {
		if status.OldestPending.IsZero() || e.created.Before(status.OldestPending) {
			status.OldestPending = e.created
		}
		if e.waitingFor != "" {
			status.Waiting[string(e.waitingFor)]++
		}
	}
	return status
}
