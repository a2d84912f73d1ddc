package manager_test

import (
	"crypto/x509"
	"slices"
	"time"

	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/store"
)

// check holds a Manager at rest to the invariants: it serves the newest
// certificate exactly while that is valid, and says why it backs off.
func (w *world) check() {
	w.mu.Lock()
	defer w.mu.Unlock()
	current, status := w.process.Current(), w.process.Status()
	w.seeServed()
	awaitsStore := !w.writeBegan.IsZero() && time.Since(w.writeBegan) < 5*time.Second
	w.require(current == nil || awaitsStore || current.Leaf.Equal(w.newest), "another certificate is served than the newest")
	if time.Since(w.steppedAt) >= time.Minute {
		w.require(current == nil || w.hostClock.Now().Before(current.Leaf.NotAfter), "an expired certificate is served")
	}
	if time.Since(w.steppedAt) >= time.Minute && !awaitsStore {
		valid := w.newest != nil && w.hostClock.Now().Before(w.newest.NotAfter)
		w.require(valid == (current != nil), "valid: %t, but served: %t", valid, current != nil)
		w.require(status.State != manager.Idle || w.hostClock.Now().Before(status.RotateAt), "idle past the deadline")
	}
	w.require(status.State != manager.BackingOff || status.Err != nil, "backing off without a cause")
	if w.breach != nil {
		w.t.Fatalf("%v; the status is: %s", w.breach, status)
	}
}

// checkStore wants the newest certificate whose write took effect.
func (w *world) checkStore() store.State {
	state, err := w.memory.Load()
	if w.folder.Dir != "" {
		state, err = store.Read(w.folder)
	}
	var leaf *x509.Certificate
	if state.Current != nil {
		leaf = state.Current.Pair.Leaf
	}
	if err != nil || state.Damage != nil || !leaf.Equal(w.snapshot().durable) {
		w.t.Fatalf("the store does not load what was saved: error %v, damage %v", err, state.Damage)
	}
	return state
}

// checkRecovery wants a right certificate after the faults, and then plain rotations.
func (w *world) checkRecovery() {
	// One back-off may be under way, and lead to an old bad answer and so to a second. So may a write that hangs.
	const patience = 2*30*time.Minute + 2*time.Minute
	for start := time.Now(); !w.isWell(); w.pass(30 * time.Second) {
		if time.Since(start) > patience {
			w.t.Fatalf("no recovery; the status is: %s", w.process.Status())
		}
	}
	before := w.snapshot().requests
	for range 8 {
		time.Sleep(healthyLifetime / 4)
		w.settle()
		if w.process.Current() == nil {
			w.t.Fatalf("a gap without any fault; the status is: %s", w.process.Status())
		}
	}
	if got := w.snapshot().requests - before; got > 4 || !w.isWell() {
		w.t.Fatalf("%d requests in two lifetimes; the status is: %s", got, w.process.Status())
	}
}

func (w *world) isWell() bool {
	current, status := w.process.Current(), w.process.Status()
	if current == nil || status.State != manager.Idle || status.Err != nil || status.StoreErr != nil || !w.isSound(current.Leaf) {
		return false
	}
	names := slices.DeleteFunc(slices.Clone(current.Leaf.DNSNames), func(name string) bool { return name == "extra.test" })
	return slices.Equal(names, w.wanted) && current.Leaf.Equal(w.snapshot().durable) && w.checkStore().Pending == nil
}
