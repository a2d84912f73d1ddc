package manager

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"time"

	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/store"
)

const (
	// storePatience is how long a request or a new certificate waits for the store.
	storePatience = 5 * time.Second
	// storeTimeout ends a call of a [ContextStore].
	storeTimeout = 30 * time.Second
)

var errStoreHangs = fmt.Errorf("the store: a call has not returned after %v", storePatience)

// A saver brings the store up to date, one call at a time and off the loop.
type saver struct {
	store ContextStore
	// unsaved is a certificate that the store does not have yet.
	unsaved *store.Entry
	// saved is the pending request in the store, unless uncertain is set.
	saved     *store.Pending
	uncertain bool
	// A write of anything but these does not wait for retryAt.
	triedEntry   *store.Entry
	triedPending *store.Pending
	// lastStored is the latest certificate that was written to the store or seen there.
	lastStored *x509.Certificate
	// mustLoad holds back every write: at the start, and after a conflict.
	mustLoad, shouldLoad bool
	conflicts            int

	call    *storeCall
	err     error
	backoff retry.Counter
	retryAt time.Time
}

// A storeCall is a load, or else up to two writes. The fields below done are its result.
type storeCall struct {
	load, savePending bool
	entry             *store.Entry
	pending           *store.Pending
	// overdue has a monotonic reading.
	overdue time.Time
	cancel  context.CancelFunc
	done    chan struct{}

	state                         store.State
	loadErr, entryErr, pendingErr error
}

// start begins the next call, if there is one to make now. The store is to hold pending, which may be nil.
func (s *saver) start(pending *store.Pending, now time.Time) {
	newEntry := s.unsaved != nil && s.unsaved != s.triedEntry
	newPending := pending != nil && pending != s.triedPending && !s.holds(pending)
	if s.call != nil || now.Before(s.retryAt) && (s.mustLoad || !newEntry && !newPending) {
		return
	}
	call := &storeCall{entry: s.unsaved, pending: pending, savePending: !newEntry && !s.holds(pending)}
	call.load = s.mustLoad || call.entry == nil && !call.savePending
	if call.load {
		if !s.mustLoad {
			s.conflicts = 0 // Nothing is left to write.
		}
		if !s.mustLoad && !s.shouldLoad {
			s.settle(nil, now)
			return
		}
		s.shouldLoad = false
	}
	var ctx context.Context
	ctx, call.cancel = context.WithTimeout(context.Background(), storeTimeout)
	call.overdue, call.done, s.call = time.Now().Add(storePatience), make(chan struct{}), call
	go call.run(ctx, s.store)
}

func (c *storeCall) run(ctx context.Context, s ContextStore) {
	defer close(c.done)
	defer c.cancel()
	if c.load {
		c.state, c.loadErr = s.LoadContext(ctx)
		return
	}
	if c.entry != nil {
		c.entryErr = s.SaveContext(ctx, *c.entry)
	}
	// While a certificate is unsaved, its pending key is what fetches it again after a restart.
	c.savePending = c.savePending && (c.pending != nil || c.entryErr == nil)
	if c.savePending {
		c.pendingErr = s.SavePendingContext(ctx, c.pending)
	}
}

// finish takes the result of a call that is done. It returns what was loaded, if anything.
func (s *saver) finish(now time.Time) *store.State {
	call := s.call
	s.call = nil
	if call.load {
		s.mustLoad = s.mustLoad || errors.Is(call.loadErr, store.ErrForeign)
		s.shouldLoad = s.shouldLoad || call.loadErr != nil
		s.settle(call.loadErr, now)
		if call.loadErr != nil {
			return nil
		}
		return &call.state
	}
	err := cmp.Or(call.entryErr, call.pendingErr)
	if errors.Is(err, store.ErrConflict) {
		s.mustLoad = true
		s.conflicts++
		if s.conflicts <= 3 { // A replica was quicker, which is no fault.
			return nil
		}
	} else {
		s.conflicts, s.triedEntry = 0, call.entry
		if call.entry != nil && call.entryErr == nil {
			s.lastStored = call.entry.Pair.Leaf
			if call.entry == s.unsaved {
				s.unsaved = nil
			}
		}
		if call.savePending {
			s.saved, s.triedPending, s.uncertain = call.pending, call.pending, call.pendingErr != nil
		}
	}
	s.settle(err, now)
	return nil
}

func (s *saver) settle(err error, now time.Time) {
	if err != nil {
		s.err, s.retryAt = fmt.Errorf("the store: %w", err), now.Add(s.backoff.Fail())
		return
	}
	s.err, s.retryAt = nil, time.Time{}
	if s.conflicts == 0 {
		s.backoff.Reset()
	}
}

func (s *saver) holds(pending *store.Pending) bool { return pending == s.saved && !s.uncertain }

// hasTried reports whether there is no point in waiting for pending to be stored.
func (s *saver) hasTried(pending *store.Pending) bool {
	return s.holds(pending) || pending == s.triedPending || s.hangs() || s.mustLoad && s.err != nil
}

func (s *saver) hangs() bool { return s.call != nil && !time.Now().Before(s.call.overdue) }

// fault is what keeps the store from being up to date.
func (s *saver) fault() error {
	if s.hangs() {
		return errStoreHangs
	}
	return s.err
}

// done and overdue never fire without a call.
func (s *saver) done() <-chan struct{} {
	if s.call == nil {
		return nil
	}
	return s.call.done
}

func (s *saver) overdue() <-chan time.Time {
	if s.call == nil || s.hangs() {
		return nil
	}
	return time.After(time.Until(s.call.overdue))
}
