package approver

import (
	"errors"
	"maps"
	"sync"
	"time"

	"github.com/certrotor/certrotor/internal/approverstatus"
)

// Status is a snapshot of an [Approver]: Err, which is nil when it is ready, and its counts by reason.
type Status = approverstatus.Status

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
