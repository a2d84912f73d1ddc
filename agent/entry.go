package agent

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/errgroup"

	"github.com/certrotor/certrotor/internal/agent/control"
	"github.com/certrotor/certrotor/internal/agent/deliver"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/internal/wallclock"
)

// parts are what an open entry consists of.
type parts struct {
	certificates []*certificate
	delivery     *deliver.Delivery
	// Each task works until its context ends, and then returns nil.
	tasks   []func(context.Context) error
	closers []func()

	// Each check returns why the entry is not ready, or nil.
	readiness []func() error
	// Once also waits for required, and until its time limit for preferred. It then returns the error of final.
	required, preferred, final []func() error
	// metrics are made for each scrape. The label is the entry's name, or empty for the Agent's main entry.
	metrics []func(label string) prometheus.Collector
}

func (p *parts) run(ctx context.Context) error {
	if len(p.tasks) == 1 {
		return p.tasks[0](ctx) // This spares a plain certificate a goroutine.
	}
	group, ctx := errgroup.WithContext(ctx)
	for _, task := range p.tasks {
		group.Go(func() error { return task(ctx) })
	}
	return group.Wait()
}

func (p *parts) close() {
	for _, release := range slices.Backward(p.closers) {
		release()
	}
}

func firstError(checks []func() error) error {
	for _, check := range checks {
		if err := check(); err != nil {
			return err
		}
	}
	return nil
}

// An entry runs one entryConfig, and opens it again until that works.
type entry struct {
	config entryConfig
	// parts is nil while the entry is not open, and openErr may then say why.
	parts   atomic.Pointer[parts]
	openErr atomic.Pointer[error]

	cancel  context.CancelFunc
	running sync.WaitGroup
}

func (e *entry) open(a *Agent) error {
	p := new(parts)
	if err := e.config.open(a, p); err != nil {
		p.close()
		e.openErr.Store(&err)
		return err
	}
	e.parts.Store(p)
	if cas := a.cas.Load(); cas != nil {
		for _, c := range p.certificates {
			c.manager.SetCAs(*cas)
		}
	}
	a.noteStatusChange()
	return nil
}

// notOpen says why there are no parts.
func (e *entry) notOpen() error {
	if err := e.openErr.Load(); err != nil {
		return *err
	}
	return errors.New("starting")
}

func (e *entry) start(ctx context.Context, a *Agent) {
	ctx, e.cancel = context.WithCancel(ctx)
	e.running.Go(func() { e.run(ctx, a) })
}

func (e *entry) run(ctx context.Context, a *Agent) {
	var backoff retry.Counter
	for p := e.awaitOpen(ctx, a); p != nil; p = e.awaitOpen(ctx, a) {
		err := p.run(ctx)
		if ctx.Err() != nil {
			return
		}
		a.log.Error("the entry has stopped; starting it again", "entry", e.config.entryName(), "error", err)
		e.openErr.Store(&err)
		e.parts.Swap(nil).close()
		wallclock.Sleep(ctx, backoff.Fail())
	}
}

// awaitOpen returns nil if ctx ends first.
func (e *entry) awaitOpen(ctx context.Context, a *Agent) *parts {
	reporter := control.NewReporter(a.homeFiles(e.config.entryName()))
	defer reporter.Close()
	var backoff retry.Counter
	var fault retry.Fault
	for e.parts.Load() == nil && ctx.Err() == nil {
		if err := e.open(a); err != nil && ctx.Err() == nil {
			fault.Set(err, func() { a.log.Error("cannot start the entry; retrying", "entry", e.config.entryName(), "error", err) })
			reporter.Write(control.Report{Kind: control.NotStarted, Summary: "cannot start", Problem: err.Error()})
			wallclock.Sleep(ctx, backoff.Fail())
		}
	}
	return e.parts.Load()
}

func (e *entry) close() {
	if e.cancel != nil {
		e.cancel()
		e.running.Wait()
	}
	if p := e.parts.Swap(nil); p != nil {
		p.close()
	}
}
