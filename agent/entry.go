package agent

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/errgroup"

	"github.com/certrotor/certrotor/health"
	"github.com/certrotor/certrotor/internal/agent/control"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/internal/wallclock"
)

// A part is one piece of an open entry, such as a manager or a port. Any field may be nil.
type part struct {
	// run works until its context ends, and then returns nil. An error has the entry opened anew.
	run func(context.Context) error
	// conditions does no I/O. The channel from changed is closed when they may next differ.
	conditions func() health.Conditions
	changed    func() <-chan struct{}
	// collector is called for each scrape. The label is the entry's name, or empty for the Agent's main entry.
	collector func(label string) prometheus.Collector
	close     func()
}

// An instance is one opening of an entry.
type instance struct {
	agent        *Agent
	parts        []*part
	certificates []*certificate
	// err says why the entry is not open. It then has no parts.
	err error
	// changed wakes the goroutine that writes the reports.
	changed latest.Wakeup
}

func (in *instance) add(p *part) { in.parts = append(in.parts, p) }

// conditions leaves out those of one part, unless that is nil.
func (in *instance) conditions(except *part) health.Conditions {
	opened := health.Check(health.Opened, health.Readiness, "CannotOpen", in.err)
	if errors.Is(in.err, errOpening) {
		opened.State, opened.Reason = health.Unknown, "Opening"
	}
	opened.Final = errors.Is(in.err, errSecondWriter)
	all := health.Conditions{opened}
	for _, p := range in.parts {
		if p.conditions != nil && p != except {
			all = append(all, p.conditions()...)
		}
	}
	return all
}

func (in *instance) noteChange() {
	in.changed.Send()
	in.agent.changed.Send()
}

func (in *instance) run(ctx context.Context) error {
	group, ctx := errgroup.WithContext(ctx)
	for _, p := range in.parts {
		if p.changed != nil {
			group.Go(func() error {
				for range latest.Changes(ctx, p.changed) {
					in.noteChange()
				}
				return nil
			})
		}
		if p.run != nil {
			group.Go(func() error { return p.run(ctx) })
		}
	}
	return group.Wait()
}

func (in *instance) close() {
	for _, p := range slices.Backward(in.parts) {
		if p.close != nil {
			p.close()
		}
	}
}

// watched returns a part that tells of its conditions only when they differ, though changed may fire more often.
func (in *instance) watched(conditions func() health.Conditions, changed func() <-chan struct{}) *part {
	return &part{conditions: conditions, run: func(ctx context.Context) error {
		var last health.Conditions
		for range latest.Changes(ctx, changed) {
			if now := conditions(); !slices.Equal(now, last) {
				last = now
				in.noteChange()
			}
		}
		return nil
	}}
}

var errOpening = errors.New("its files have not answered yet; if that lasts, check the mounts of its folders")

// An entry keeps one entryConfig open. All of its I/O is on goroutines of its own.
type entry struct {
	config   entryConfig
	instance atomic.Pointer[instance]
	cancel   context.CancelFunc
	// The entry closes tried after its first try to open, and waits for mayRun before it does more.
	tried, mayRun, stopped chan struct{}
}

func newEntry(a *Agent, config entryConfig) *entry {
	ctx, cancel := context.WithCancel(context.Background())
	e := &entry{config: config, cancel: cancel, tried: make(chan struct{}), mayRun: make(chan struct{}), stopped: make(chan struct{})}
	e.instance.Store(&instance{err: errOpening})
	go func() {
		defer close(e.stopped)
		e.open(ctx, a)
		close(e.tried)
		if latest.Await(ctx, e.mayRun) {
			e.run(ctx, a)
		}
		e.instance.Load().close()
	}()
	return e
}

// openErr is nil for an entry that is open, or still opening.
func (e *entry) openErr() error {
	if err := e.instance.Load().err; !errors.Is(err, errOpening) {
		return err
	}
	return nil
}

func (e *entry) open(ctx context.Context, a *Agent) {
	opening, opened := context.WithCancel(ctx)
	defer opened()
	slow := time.AfterFunc(openPatience+stopPatience, func() {
		a.log.Error("cannot start the entry; waiting", "entry", e.config.entryName(), "error", errOpening)
		reporter := control.NewReporter(a.homeFiles(e.config.entryName()))
		defer reporter.Close()
		reporter.Write(notStarted(&instance{err: errOpening}))
		<-opening.Done()
	})
	defer slow.Stop()
	in := &instance{agent: a, changed: latest.NewWakeup()}
	if err := e.config.open(in); err != nil {
		in.close()
		in = &instance{err: err}
	} else {
		in.addReports(e.config)
	}
	e.instance.Store(in)
	a.changed.Send()
}

func notStarted(in *instance) control.Report {
	return control.Report{Kind: control.NotStarted, Summary: "cannot start", Conditions: in.conditions(nil)}
}

func (e *entry) run(ctx context.Context, a *Agent) {
	var backoff retry.Counter
	var fault retry.Fault
	var clusterKnows bool
	home := a.homeFiles(e.config.entryName())
	reporter := control.NewReporter(home)
	defer reporter.Close()
	for ctx.Err() == nil {
		in := e.instance.Load()
		if in.err == nil {
			if last := control.ReadReport(home); last != nil && last.Kind == control.NotStarted {
				reporter.Close()
				control.RemoveReport(home)
			}
			if cas := a.followedCAs.Load(); cas != nil {
				for _, c := range in.certificates {
					c.manager.SetCAs(*cas)
				}
			}
			err := in.run(ctx)
			if ctx.Err() != nil {
				return
			}
			fault = retry.Fault{}
			e.instance.Store(&instance{err: err})
			a.changed.Send()
			in.close()
			in = e.instance.Load()
		}
		if fault.Set(in.err) {
			a.log.Error("cannot start the entry; retrying", "entry", e.config.entryName(), "error", in.err)
			clusterKnows = false
		}
		reporter.Write(notStarted(in))
		if n, isNode := e.config.(Node); isNode && n.Report && !clusterKnows {
			clusterKnows = n.reportFailure(ctx, in.err) == nil
		}
		if wallclock.Sleep(ctx, backoff.Fail()) {
			e.open(ctx, a)
		}
	}
}
