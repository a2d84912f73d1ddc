package manager_test

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/store"
)

// A hangingStore blocks each write while hang is set, until release is closed.
type hangingStore struct {
	store.Memory
	hang    atomic.Bool
	release chan struct{}
}

func (h *hangingStore) block() {
	if h.hang.Load() {
		<-h.release
	}
}

func (h *hangingStore) Save(entry store.Entry) error { h.block(); return h.Memory.Save(entry) }

func (h *hangingStore) SavePending(p *store.Pending) error { h.block(); return h.Memory.SavePending(p) }

func TestHangingStoreStopsNeitherRotationNorRun(t *testing.T) {
	inScene(t, func(s *scene) {
		disk := &hangingStore{release: make(chan struct{})}
		defer close(disk.release)
		s.config.Store = disk
		s.start()
		disk.hang.Store(true)
		for range 100 {
			pass(day)
			if current := s.wantServed("a.test"); !time.Now().Before(current.Leaf.NotAfter) {
				s.t.Fatal("it serves an expired certificate")
			}
		}
		s.wantCause("has not returned")
		s.wantRequestsBetween(4, 5)
		start := time.Now()
		s.stop()
		if took := time.Since(start); took > time.Second {
			s.t.Errorf("Run took %v of fake time to return", took)
		}
	})
}

func TestStoreThatComesBackGetsTheNewestCertificate(t *testing.T) {
	inScene(t, func(s *scene) {
		disk := &hangingStore{release: make(chan struct{})}
		s.config.Store = disk
		disk.hang.Store(true)
		s.start()
		pass(lifetime)
		close(disk.release)
		pass(0)
		if stored := testpki.Must(disk.Load()); stored.Current.Pair != s.Current() || stored.Pending != nil || s.Status().StoreErr != nil {
			s.t.Errorf("the store has %+v, and the status is %s", stored, s.Status())
		}
	})
}

// A remoteStore hangs until its context ends.
type remoteStore struct {
	store.Memory
	calls, open atomic.Int32
}

func (r *remoteStore) LoadContext(context.Context) (store.State, error) {
	r.calls.Add(1)
	return r.Load()
}

func (r *remoteStore) SaveContext(ctx context.Context, _ store.Entry) error {
	return r.SavePendingContext(ctx, nil)
}

func (r *remoteStore) SavePendingContext(ctx context.Context, _ *store.Pending) error {
	r.open.Add(1)
	defer r.open.Add(-1)
	<-ctx.Done()
	return ctx.Err()
}

func TestContextStoreIsLoadedByRunAndCancelledWithIt(t *testing.T) {
	inScene(t, func(s *scene) {
		remote := new(remoteStore)
		s.config.Store = remote
		if m := testpki.Must(manager.New(s.config)); remote.calls.Load() != 0 || m.Status().State != manager.Loading {
			s.t.Errorf("after New, %d calls and the status %s", remote.calls.Load(), m.Status())
		}
		s.start()
		pass(10 * time.Second)
		s.wantServed("a.test")
		s.stop()
		if remote.open.Load() != 0 {
			s.t.Error("a call outlives Run")
		}
	})
}

func TestAnyStoreIsRepaired(t *testing.T) {
	inScene(t, func(s *scene) {
		disk := new(forgetfulStore)
		s.config.Store, s.config.PollInterval = disk, 0
		s.start()
		disk.forgotten.Store(true)
		pass(time.Minute)
		s.wantRequests(1)
		if disk.forgotten.Load() || s.Status().Failures[manager.DamagedStore] != 1 {
			s.t.Errorf("it was not written again: %v", s.Status().Failures)
		}
	})
}

type forgetfulStore struct {
	store.Memory
	forgotten atomic.Bool
}

func (f *forgetfulStore) Load() (store.State, error) {
	if f.forgotten.Load() {
		return store.State{}, nil
	}
	return f.Memory.Load()
}

func (f *forgetfulStore) Save(entry store.Entry) error {
	f.forgotten.Store(false)
	return f.Memory.Save(entry)
}

func TestSecondWriterIsNamedOnceAndItsCertificateLeft(t *testing.T) {
	inScene(t, func(s *scene) {
		s.start()
		ours, theirs := s.Current(), testpki.NewCA("ca").Leaf(testpki.Valid(0, lifetime)).TLS
		s.must(s.disk.Save(store.Entry{Pair: theirs}))
		pass(3 * day)
		s.wantCurrent(ours)
		if s.log.Count("second writer") != 1 || s.Status().Damage == nil || s.disk.state().Current.Pair != theirs {
			s.t.Errorf("logged %d times, with damage %v", s.log.Count("second writer"), s.Status().Damage)
		}
	})
}

func TestExpiredCertificateIsNotServedWithoutRun(t *testing.T) {
	inScene(t, func(s *scene) {
		s.start()
		s.stop()
		neverRun := testpki.Must(manager.New(s.config))
		s.wantServed("a.test")
		pass(lifetime)
		if s.Current() != nil || neverRun.Current() != nil {
			s.t.Error("it is served")
		}
	})
}

func TestAnswerThatIsBeingSavedCountsAsTheRenewal(t *testing.T) {
	inScene(t, func(s *scene) {
		s.config.Store = &flakyStore{saveDelay: time.Second}
		s.start()
		s.wantCurrent(nil)
		s.renew()
		pass(time.Minute)
		s.wantRequests(1)

		changed := s.Changed()
		s.renew()
		s.renew()
		<-changed
		s.Renew() // Whoever has seen the answer means that one.
		pass(time.Minute)
		s.wantRequests(3)
	})
}
