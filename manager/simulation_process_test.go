package manager_test

import (
	"cmp"
	"context"
	"errors"
	"math/bits"
	"sync"
	"sync/atomic"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/store"
)

var errKilled = errors.New("killed")

// A process is one run of a Manager. It stands between that and the store and
// the API, where it applies the faults and tells the invariants what it sees.
type process struct {
	*manager.Manager
	w       *world
	store   manager.Store
	api     *fake.CSRClient
	ctx     context.Context
	kill    context.CancelFunc
	running sync.WaitGroup
	// stepsLeft, if positive, is the number of steps until the kill. Each effect has one before it and one after.
	stepsLeft int
	// open counts the API calls and watches that have not ended.
	open atomic.Int32
}

func newProcess(w *world) *process {
	p := &process{w: w, store: &w.memory, api: w.cluster.CSRsAs("node")}
	p.ctx, p.kill = context.WithCancel(context.Background())
	if w.folder.Dir != "" {
		p.store = testpki.Must(store.Open(w.folder))
	}
	return p
}

func (p *process) run() {
	p.running.Go(func() {
		err := p.Run(p.ctx)
		p.w.mu.Lock()
		defer p.w.mu.Unlock()
		// synctest would let a goroutine pass that ends by itself, a little later.
		p.w.require(err == nil && p.open.Load() == 0, "Run returned %v with %d calls open", err, p.open.Load())
	})
}

func (p *process) stop() {
	p.kill()
	p.running.Wait()
	if files, ok := p.store.(*store.Files); ok {
		_ = files.Close()
	}
}

// step reports whether the process lives on. If so, it calls note under the world's lock.
func (p *process) step(note func()) bool {
	p.w.mu.Lock()
	defer p.w.mu.Unlock()
	p.stepsLeft--
	if p.stepsLeft == 0 || p.w.breach != nil {
		p.kill()
	}
	if p.ctx.Err() == nil {
		note()
	}
	return p.ctx.Err() == nil
}

// effect does nothing once the process is dead, and a kill just after it hides its result.
func effect[R any](p *process, note func(), do func() (R, error)) (none R, err error) {
	p.open.Add(1)
	defer p.open.Add(-1)
	if !p.step(note) {
		return none, errKilled
	}
	result, err := do()
	if !p.step(func() {}) {
		return none, errKilled
	}
	return result, err
}

func (p *process) Load() (store.State, error) {
	p.w.mu.Lock()
	defer p.w.mu.Unlock()
	return p.store.Load()
}

func (p *process) write(fails *bool, note func(), do func() error) error {
	var delay time.Duration
	_, err := effect(p, func() { note(); delay, p.w.writeBegan = p.w.faults.writeDelay, time.Now() }, func() (_ struct{}, err error) {
		lives := delay == 0 || wallclock.Sleep(p.ctx, delay)
		p.w.mu.Lock()
		defer p.w.mu.Unlock()
		p.w.seeServed()
		p.w.writeBegan, p.w.behindSlowWrite = time.Time{}, delay > 0
		if !lives {
			return struct{}{}, errKilled
		}
		if !*fails || p.w.faults.lateFailure {
			err = do()
		}
		if *fails {
			err = cmp.Or(err, errDiskFull)
		}
		return struct{}{}, err
	})
	return err
}

func (p *process) Save(entry store.Entry) error {
	return p.write(&p.w.faults.noSave, func() { p.w.accepted(entry.Pair) }, func() error {
		p.w.stored(entry.Pair.Leaf)
		return p.store.Save(entry)
	})
}

func (p *process) SavePending(pending *store.Pending) error {
	return p.write(&p.w.faults.noPending, func() { p.w.preparing(pending) }, func() error { return p.store.SavePending(pending) })
}

func (p *process) Create(ctx context.Context, request *certv1.CertificateSigningRequest, options metav1.CreateOptions) (*certv1.CertificateSigningRequest, error) {
	note := func() {
		if p.w.called(); len(options.DryRun) == 0 {
			p.w.requested(request)
		}
	}
	return effect(p, note, func() (*certv1.CertificateSigningRequest, error) {
		return p.api.Create(ctx, request, options)
	})
}

func (p *process) List(ctx context.Context, options metav1.ListOptions) (*certv1.CertificateSigningRequestList, error) {
	return effect(p, p.w.called, func() (*certv1.CertificateSigningRequestList, error) { return p.api.List(ctx, options) })
}

func (p *process) Watch(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
	var silent bool
	watcher, err := effect(p, func() { p.w.called(); silent = p.w.faults.silentWatches }, func() (watch.Interface, error) {
		if silent {
			return watch.NewFake(), nil
		}
		return p.api.Watch(ctx, options)
	})
	if err != nil {
		return nil, err
	}
	p.open.Add(1)
	return countedWatch{watcher, &p.open}, nil
}

type countedWatch struct {
	watch.Interface
	open *atomic.Int32
}

func (c countedWatch) Stop() {
	c.Interface.Stop()
	c.open.Add(-1)
}

func (w *world) apiFault(call fake.Call) error {
	if call.User != "node" {
		return nil
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.faults.apiPattern = bits.RotateLeft8(w.faults.apiPattern, 1)
	if w.faults.apiPattern&1 == 0 {
		return nil
	}
	return w.faults.api
}
