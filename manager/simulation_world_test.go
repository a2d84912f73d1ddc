package manager_test

import (
	"log/slog"
	"os"
	"sync"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/store"
)

const healthyLifetime = time.Hour

// A world is one host and its cluster. The test's goroutine changes it only
// while the Manager is at rest, and the Manager's goroutines hold mu.
type world struct {
	t  *rapid.T
	mu sync.Mutex

	cluster                 *fake.Cluster
	behaviour               fake.Config
	hostClock, clusterClock steppedClock
	steppedAt               time.Time

	// The store is in folder if that has a Dir, and else in memory.
	folder store.Config
	memory store.Memory

	faults faults
	// wanted is nil while there is no template.
	wanted  []string
	process *process
	invariants
}

// faults are those of the network and the disk.
type faults struct {
	// api fails the calls whose bits are set in apiPattern, which repeats.
	api        error
	apiPattern uint8
	// silentWatches are opened, and then say nothing.
	silentWatches bool
	// noSave and noPending fail writes; with lateFailure, after they took effect.
	noSave, noPending, lateFailure bool
	// writeDelay is the time that each write takes.
	writeDelay time.Duration
}

func newWorld(t *rapid.T) *world {
	w := &world{t: t, cluster: fake.New(fake.Config{}), wanted: []string{"a.test"}}
	w.seen = map[string]bool{}
	// Real files are slow, so only some histories have them.
	if rapid.IntRange(0, 11).Draw(t, "store") == 7 {
		w.folder = store.Config{Dir: testpki.Must(os.MkdirTemp("", "certrotor-simulation")), Prefix: "server"}
	}
	w.healCluster()
	w.start()
	synctest.Wait()
	return w
}

func (w *world) close() {
	w.process.stop()
	if w.folder.Dir != "" {
		_ = os.RemoveAll(w.folder.Dir)
	}
}

// change edits the world while no goroutine of the Manager is looking.
func (w *world) change(edit func()) {
	w.mu.Lock()
	edit()
	behaviour := w.behaviour
	w.mu.Unlock()
	w.cluster.Configure(behaviour)
}

func (w *world) healCluster() {
	w.change(func() {
		w.behaviour = fake.Config{Decide: fake.ApproveAll, Lifetime: healthyLifetime, Clock: &w.clusterClock, Fault: w.apiFault}
		w.faults = faults{}
	})
}

// start does what an agent does: load the store, run, and then learn the names.
func (w *world) start() {
	p := newProcess(w)
	w.change(func() { w.process = p; w.restarted() })
	var err error
	p.Manager, err = manager.New(manager.Config{Spec: serving(), Client: p, Store: p, Clock: &w.hostClock, Logger: slog.New(slog.DiscardHandler)})
	if err != nil {
		w.t.Fatalf("the Manager does not start: %v", err)
	}
	w.check()
	p.run()
	w.tell()
}

func (w *world) tell() {
	if w.wanted == nil {
		w.process.ClearTemplate(nil)
	} else if err := w.process.SetTemplate(hosts(w.wanted...)); err != nil {
		w.t.Fatal(err)
	}
}

func (w *world) restart() {
	w.process.stop()
	w.start()
}

// settle lets the Manager come to rest, restarts it if it was killed, and checks it.
func (w *world) settle() {
	synctest.Wait()
	if w.process.ctx.Err() != nil && w.snapshot().breach == nil {
		w.restart()
		synctest.Wait()
	}
	w.check()
}

// pass lets time go by, but stops early after a handful of requests: more would show nothing new.
func (w *world) pass(d time.Duration) {
	before := w.snapshot()
	for slice := time.Second; d > 0; slice = min(2*slice, 10*time.Minute) {
		time.Sleep(min(slice, d))
		d -= slice
		w.settle()
		if now := w.snapshot(); now.requests >= before.requests+4 || now.calls >= before.calls+40 {
			return
		}
	}
}

func (w *world) snapshot() invariants {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.invariants
}
