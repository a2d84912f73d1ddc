package agent

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/types"

	"github.com/certrotor/certrotor/internal/agent/control"
	"github.com/certrotor/certrotor/internal/filewatch"
	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/jitter"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/metrics"
	"github.com/certrotor/certrotor/store"
)

// reportDelay keeps a report's writes out of a rotation's way.
const reportDelay = 200 * time.Millisecond

// A certificate is one that a manager of this Agent keeps.
type certificate struct {
	name    string
	manager *manager.Manager
	window  jitter.Window
	// files is where the commands status and renew find it, and also its store unless it has a secret.
	files  store.Config
	secret types.NamespacedName
	// problems return faults outside the manager.
	problems []func() error
}

// keep adds a certificate whose manager one of p's tasks runs.
func (a *Agent) keep(p *parts, c *certificate) {
	p.certificates = append(p.certificates, c)
	p.readiness, c.problems = append(p.readiness, c.keyErr), append(c.problems, c.keyErr)
	p.metrics = append(p.metrics, func(string) prometheus.Collector { return metrics.Certificate(c.name, c.manager.Status) })
	p.tasks = append(p.tasks, func(ctx context.Context) error { a.keepReport(ctx, c); return nil })
}

func (c *certificate) keyErr() error {
	if err := c.manager.Status().KeyErr; err != nil {
		return fmt.Errorf("the key cannot sign: %w", err)
	}
	return nil
}

func (c *certificate) source() source {
	from := source{name: c.name, pair: c.manager, keys: c.files.Keys}
	if c.files.Dir != "" {
		from.marker = control.DeliveredPath(c.files)
	}
	if c.secret.Name == "" {
		from.certFile, from.keyFile = c.files.CurrentPath(), c.files.CurrentPath()
	}
	return from
}

// homeFiles places an entry's report in the Agent's Dir.
func (a *Agent) homeFiles(name string) store.Config { return store.Config{Dir: a.dir, Prefix: name} }

func (a *Agent) keepReport(ctx context.Context, c *certificate) {
	reporter, redirect := control.NewReporter(c.files), control.NewReporter(a.homeFiles(c.files.Prefix))
	defer reporter.Close()
	defer redirect.Close()
	dir, _ := filepath.Abs(c.files.Dir)
	elsewhere := claimPath(c.files.CurrentPath()) != claimPath(a.homeFiles(c.files.Prefix).CurrentPath())
	for ctx.Err() == nil {
		changed := c.manager.StatusChanged()
		reporter.Write(c.report())
		if elsewhere {
			redirect.Write(control.Report{Kind: control.Redirect, Dir: dir})
		}
		select {
		case <-ctx.Done():
		case <-changed:
			wallclock.Sleep(ctx, reportDelay)
			a.noteStatusChange()
		case <-time.After(wallclock.FilePoll):
		}
	}
	reporter.Write(c.report())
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

// takeRenewalOrders serves the command renew until ctx ends. One watcher serves
// all certificates, since a user may have only 128 on Linux.
func (a *Agent) takeRenewalOrders(ctx context.Context) {
	for ctx.Err() == nil {
		watchCtx, stop := context.WithCancel(ctx)
		updated := a.entries.Changed()
		go func() {
			select {
			case <-updated:
				stop()
			case <-watchCtx.Done():
			}
		}()
		for range filewatch.Wakeups(watchCtx, filewatch.DefaultPoll, a.orderPaths()...) {
			for c := range a.certificates() {
				control.TakeOrder(c.files, c.manager.Renew)
			}
		}
		stop()
	}
}

// orderPaths covers the certificates that are open now. The poll finds the orders for the others.
func (a *Agent) orderPaths() (paths []string) {
	for c := range a.certificates() {
		if c.files.Dir != "" {
			paths = append(paths, control.OrderPath(c.files))
		}
	}
	return paths
}
