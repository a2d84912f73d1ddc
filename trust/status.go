package trust

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/retry"
)

// Status is a snapshot of a [Syncer].
type Status struct {
	// CAs counts the certificates in the bundle. It is zero until every source has been good once.
	CAs int
	// NotAfter is the expiry of the longest-lived one.
	NotAfter time.Time
	// Sources and Targets are in the order of the Config, without repeats.
	Sources, Targets []EndpointStatus
}

// EndpointStatus is a snapshot of one source or target.
type EndpointStatus struct {
	// Name is the source or the target.
	Name string
	// Err says what is wrong, or is nil. It is not nil before the first attempt has ended.
	Err error
	// GoodAt is when it was last found good, or made so. It is zero if it never was.
	GoodAt time.Time
	// Changes counts the contents taken from a source, or the writes to a target.
	Changes uint64
	// Failures counts the faults. One that lasts counts once.
	Failures uint64
}

// Status returns a snapshot.
func (s *Syncer) Status() Status {
	var status Status
	if b := s.bundle.Load(); b != nil {
		status.CAs, status.NotAfter = len(b.CAs), b.NotAfter
	}
	s.merging.Lock()
	defer s.merging.Unlock()
	for _, in := range s.sources {
		source := in.snapshot()
		source.Err = cmp.Or(source.Err, s.mergeFault.Err())
		status.Sources = append(status.Sources, source)
	}
	for _, out := range s.targets {
		status.Targets = append(status.Targets, out.snapshot())
	}
	return status
}

// StatusChanged returns a channel that is closed when [Syncer.Status] may next have changed.
func (s *Syncer) StatusChanged() <-chan struct{} { return s.statusChanged.Changed() }

// Ready returns nil once there is a bundle with a CA that has not expired, and
// else the reason. A failing target shows only in [Syncer.Status].
func (s *Syncer) Ready() error {
	switch status := s.Status(); {
	case status.CAs == 0:
		return errors.Join(errors.New("no bundle yet"), faults(status.Sources))
	case time.Now().After(status.NotAfter):
		return fmt.Errorf("the last CA of the bundle expired at %s", status.NotAfter.Format(time.RFC3339))
	}
	return nil
}

func faults(endpoints []EndpointStatus) error {
	var all []error
	for _, e := range endpoints {
		if e.Err != nil {
			all = append(all, fmt.Errorf("%s: %w", e.Name, e.Err))
		}
	}
	return errors.Join(all...)
}

// A tracker keeps the status of one source or target.
type tracker struct {
	recorded *latest.Signal
	log      *slog.Logger
	mu       sync.Mutex
	status   EndpointStatus
}

func (t *tracker) start(s *Syncer, role, name string) {
	t.log, t.recorded, t.status = s.log.With(role, name), &s.statusChanged, EndpointStatus{Name: name, Err: errors.New("not read yet")}
}

// record reports whether err is a new fault, for the caller to log or return.
func (t *tracker) record(changed bool, err error) (newFault bool) {
	defer t.recorded.Send()
	t.mu.Lock()
	defer t.mu.Unlock()
	s := &t.status
	if changed {
		s.Changes++
	}
	switch {
	case err == nil:
		if s.Err != nil && s.Failures > 0 && !changed {
			t.log.Info("all is right again")
		}
		s.GoodAt = time.Now()
	case !retry.Same(rootCause(s.Err), rootCause(err)):
		s.Failures++
		newFault = true
	}
	s.Err = err
	return newFault
}

// rootCause leaves out the step at which a fault showed, such as a list or a watch.
func rootCause(err error) error {
	for errors.Unwrap(err) != nil {
		err = errors.Unwrap(err)
	}
	return err
}

func (t *tracker) snapshot() EndpointStatus {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.status
}
