package agent

import (
	"context"
	"errors"
	"path/filepath"
	"reflect"
	"sync"
	"time"

	"github.com/certrotor/certrotor/internal/agent/control"
	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/store"
)

const (
	// reportDelay keeps a report's writes out of a rotation's way.
	reportDelay = 200 * time.Millisecond
	// reportPatience is how long a disk that hangs holds up the other reports, once.
	reportPatience = time.Second
)

// homeFiles places an entry's report in the Agent's Dir.
func (a *Agent) homeFiles(name string) store.Config { return store.Config{Dir: a.dir, Prefix: name} }

// keepReports serves the command status until ctx ends. One goroutine serves all
// certificates, since stacks are much of an idle certificate's memory.
func (a *Agent) keepReports(ctx context.Context) {
	for ctx.Err() == nil {
		events := []reflect.SelectCase{receive(ctx.Done()), receive(time.After(wallclock.FilePoll)), receive(a.StatusChanged())}
		firstManager := len(events)
		for c := range a.certificates() {
			events = append(events, receive(c.manager.StatusChanged()))
			c.reports.update(c.report())
		}
		chosen, _, _ := reflect.Select(events)
		if chosen >= firstManager {
			wallclock.Sleep(ctx, reportDelay)
			a.noteStatusChange()
		}
	}
}

func receive[T any](channel <-chan T) reflect.SelectCase {
	return reflect.SelectCase{Dir: reflect.SelectRecv, Chan: reflect.ValueOf(channel)}
}

func (c *certificate) report() control.Report {
	var problems error
	for _, problem := range c.problems {
		problems = errors.Join(problems, problem())
	}
	status := c.manager.Status()
	report := control.Describe(status, c.window, problems)
	if c.secret.Name != "" {
		report.Secret = control.DescribeSecret(c.secret.String(), status)
	}
	return report
}

// reportFiles are a certificate's report, and a pointer to it if that is not in the Agent's Dir.
type reportFiles struct {
	mu     sync.Mutex
	closed bool
	own    *control.Reporter
	// home is nil if it would be own.
	home *control.Reporter
	dir  string
}

func newReportFiles(own, home store.Config) *reportFiles {
	r := &reportFiles{own: control.NewReporter(own)}
	if claimPath(own.CurrentPath()) != claimPath(home.CurrentPath()) {
		r.home = control.NewReporter(home)
		r.dir, _ = filepath.Abs(own.Dir)
	}
	return r
}

func (r *reportFiles) update(report control.Report) {
	idle := r.mu.TryLock()
	if !idle {
		return
	}
	written := make(chan struct{})
	go func() {
		defer close(written)
		defer r.mu.Unlock()
		r.write(report)
	}()
	select {
	case <-written:
	case <-time.After(reportPatience):
	}
}

func (r *reportFiles) write(report control.Report) {
	if r.closed {
		return
	}
	r.own.Write(report)
	if r.home != nil {
		r.home.Write(control.Report{Kind: control.Redirect, Dir: r.dir})
	}
}

// close leaves the last report in place.
func (r *reportFiles) close(last control.Report) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.write(last)
	r.closed = true
	r.own.Close()
	if r.home != nil {
		r.home.Close()
	}
}
