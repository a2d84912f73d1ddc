package manager

import (
	"bytes"
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/store"
)

// A Store keeps a certificate across restarts. [store.Files] and [store.Memory] are Stores.
//
// A Manager makes one call at a time, and waits five seconds for it at most. It
// loads the Store again from time to time, and writes again what has been lost.
type Store interface {
	Load() (store.State, error)
	Save(store.Entry) error
	// SavePending with nil removes the pending request.
	SavePending(*store.Pending) error
}

// A ContextStore is a [Store] across a network. A Manager uses these methods in
// place of the plain ones, and first loads it in Run, since New sends nothing.
type ContextStore interface {
	LoadContext(context.Context) (store.State, error)
	SaveContext(context.Context, store.Entry) error
	SavePendingContext(context.Context, *store.Pending) error
}

// A WatchedStore is a [Store] that says when to load it, and so is not polled.
//
// Replicas can share one if its writes fail with [store.ErrConflict] once
// another has written. Each then takes up the other's request and certificate.
type WatchedStore interface {
	// Watch calls changed whenever Load may give something new, until ctx ends.
	Watch(ctx context.Context, changed func())
}

type withoutContext struct{ Store }

func (s withoutContext) LoadContext(context.Context) (store.State, error) { return s.Load() }

func (s withoutContext) SaveContext(_ context.Context, entry store.Entry) error { return s.Save(entry) }

func (s withoutContext) SavePendingContext(_ context.Context, pending *store.Pending) error {
	return s.SavePending(pending)
}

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
		s.err, s.retryAt = fmt.Errorf("the store: %w", err), now.Add(s.backoff.FailAfter(retry.After(err)))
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

// stopGrace is how long the last writes may take once Run's context has ended.
const stopGrace = 500 * time.Millisecond

// save starts whatever call the store needs next.
func (l *loop) save() {
	var wanted *store.Pending
	if l.pending != nil && !l.pending.superseded {
		wanted = l.pending.Pending
	}
	l.saver.start(wanted, l.now)
	l.report.stored(l.saver.fault())
}

// finishCall acts on the result of a call to the store.
func (l *loop) finishCall() {
	l.readClock()
	switch stored := l.saver.finish(l.now); {
	case stored == nil:
	case !l.loaded:
		l.saver.settle(l.resume(*stored), l.now)
		l.saver.mustLoad = !l.loaded
	default:
		l.saver.mustLoad = false
		l.reconcileCertificate(*stored)
		l.reconcilePending(stored.Pending)
	}
}

// awaitSave gives the store its chance at a new certificate, so that a program which
// hears of that finds it in the files. The old one's expiry ends the wait.
func (l *loop) awaitSave(ctx context.Context) {
	var expiry <-chan time.Time
	if l.current != nil && !l.current.expired(l.now) {
		expiry = time.After(l.current.leaf.NotAfter.Sub(l.now))
	}
	for s := &l.saver; s.unsaved != nil && s.unsaved != s.triedEntry; {
		l.save()
		if s.call == nil || s.hangs() {
			return
		}
		select {
		case <-s.done():
			l.finishCall()
		case <-s.overdue():
		case <-expiry:
			return
		case <-ctx.Done():
			return
		}
	}
}

// watchStore returns a channel that says when to load the store, and one that is closed when the watch has ended.
func (l *loop) watchStore(ctx context.Context) (changes latest.Wakeup, ended chan struct{}) {
	ended = make(chan struct{})
	watched, ok := l.config.Store.(WatchedStore)
	if !ok {
		close(ended)
		return nil, ended
	}
	changes = latest.NewWakeup()
	go func() {
		defer close(ended)
		watched.Watch(ctx, changes.Send)
	}()
	return changes, ended
}

// drain lets the last writes finish. A store that hangs and takes no context keeps its goroutine.
func (l *loop) drain(watchEnded <-chan struct{}) {
	l.saver.shouldLoad = false
	for grace, working := time.After(stopGrace), l.loaded; working; {
		l.save()
		working = l.saver.call != nil && awaitClose(l.saver.done(), grace)
		if working {
			l.finishCall()
		}
	}
	if call := l.saver.call; call != nil {
		call.cancel()
		awaitClose(call.done, time.After(stopGrace))
	}
	awaitClose(watchEnded, time.After(stopGrace))
}

// awaitClose reports whether done was closed before the limit.
func awaitClose(done <-chan struct{}, limit <-chan time.Time) bool {
	select {
	case <-done:
		return true
	case <-limit:
		return false
	}
}

// resume carries on from what the store holds at the start.
func (l *loop) resume(stored store.State) error {
	if stored.Current != nil {
		found, err := newCertificate(*stored.Current, l.config)
		if err != nil {
			return fmt.Errorf("the stored certificate: %w", err)
		}
		shared := l.config.Bootstrap
		found.shared = shared != nil && slices.EqualFunc(shared.Certificate, found.Pair.Certificate, bytes.Equal)
		l.adopt(found)
	}
	if stored.Pending != nil && !l.own.hasKey(stored.Pending) {
		l.pending = &pending{Pending: stored.Pending, filed: true}
	}
	l.report.skippedCorrupt(stored.Damage)
	l.loaded, l.saver.saved = true, stored.Pending
	return nil
}

// adopt takes up a stored certificate. That is no reason to ask again at once for a name that it lacks.
func (l *loop) adopt(found *certificate) {
	l.own, l.saver.lastStored, l.lastAsked = found, found.leaf, found.requested
	if len(found.lacking) > 0 {
		l.backoff.issued([]Reason{Incomplete}, earlier(found.Received, l.now), found)
		l.report.set(MissingNames, found.lackingError())
	}
}

// reconcileCertificate has what the store lost written again, and takes up what a replica stored.
// A sound certificate from another program stays in the store until the next rotation.
func (l *loop) reconcileCertificate(stored store.State) {
	var found *certificate
	if stored.Current != nil {
		found, _ = newCertificate(*stored.Current, l.config)
	}
	switch {
	case found != nil && l.own != nil && found.leaf.Equal(l.own.leaf):
		if len(found.Pair.Certificate) >= len(l.own.Pair.Certificate) {
			l.saver.unsaved = nil
		}
		l.replaced, found = nil, l.own // One parsed copy is enough.
	case found == nil || stored.Damage != nil && l.own != nil:
		if l.own != nil && l.saver.unsaved == nil {
			l.saver.unsaved = new(l.own.Entry)
			l.report.lost(stored.Damage)
		}
		return
	case found.leaf.Equal(l.saver.lastStored):
	case found.Received.IsZero():
		l.replaced = l.own
		l.report.secondWriter()
	case l.prefers(found):
		l.stopAttempt()
		l.report.rotated(cmp.Or(l.decision.reason, Resumed), "", found)
		l.backoff.issued(nil, l.now, found)
		l.adopt(found)
		if l.pending != nil && found.hasKey(l.pending.Pending) {
			l.pending = nil
		}
		l.forced, l.saver.unsaved = false, nil
	case l.own != nil && found.Pair.Leaf.NotBefore.Before(l.own.Pair.Leaf.NotBefore):
		// A replica that starts now would take the older one, as after a restore from a backup.
		l.saver.unsaved = new(l.own.Entry)
		l.report.lost(errors.New("the store has an older certificate again"))
	case l.own != nil:
		l.replaced = l.own
		l.report.secondWriter()
	}
	l.saver.lastStored = found.leaf
}

// prefers leaves out a certificate for other names, or replicas with two configurations would undo each other's work.
func (l *loop) prefers(found *certificate) bool {
	sameNames := l.wanted == nil || found.wasRequested(l.wanted)
	return found.check(l.now) == nil && !found.outdated && sameNames &&
		(l.own == nil || !found.Pair.Leaf.NotBefore.Before(l.own.Pair.Leaf.NotBefore))
}

// reconcilePending takes up a replica's request for the same certificate in place of our own.
func (l *loop) reconcilePending(stored *store.Pending) {
	switch saved := l.saver.saved; {
	case stored == nil:
		l.saver.saved, l.saver.uncertain = nil, false
	case saved != nil && saved.Name == stored.Name || l.own.hasKey(stored):
	default:
		found := &pending{Pending: stored, filed: true, fromReplica: true}
		l.recognize(found)
		if found.fits(l.wanted) || l.wanted == nil {
			l.stopAttempt()
			l.pending, l.saver.saved, l.saver.uncertain = found, stored, false
		}
	}
}

// hasKey reports whether c, which may be nil, is the answer to p. A kill can fall
// between saving a certificate and removing its pending key.
func (c *certificate) hasKey(p *store.Pending) bool {
	return c != nil && pemfile.SameKey(c.leaf.PublicKey, p.Key.Public())
}
