package control

import (
	"context"
	"encoding/json"
	"os"
	"sync"
	"time"

	"github.com/gofrs/flock"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/filewatch"
	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/jitter"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/store"
)

// reportDelay keeps the report's writes out of a rotation's way.
const reportDelay = 200 * time.Millisecond

// A Certificate is one that this process keeps.
type Certificate struct {
	Files   store.Config
	Manager *manager.Manager
	Window  jitter.Window
	// Problem, if set, returns a fault outside the manager, and a channel that is closed when that changes.
	Problem func() (<-chan struct{}, error)
}

// Serve keeps the reports current and takes orders to renew, until ctx ends.
// Its own failures are silent: they cost a view of the agent, never a certificate.
func Serve(ctx context.Context, certificates []Certificate) {
	var running sync.WaitGroup
	var orders []string
	for _, c := range certificates {
		orders = append(orders, path(c.Files, renewSuffix))
		running.Go(func() { c.keepReport(ctx) })
	}
	for range filewatch.Wakeups(ctx, filewatch.DefaultPoll, orders...) {
		for i, c := range certificates {
			if os.Remove(orders[i]) == nil {
				c.Manager.Renew()
			}
		}
	}
	running.Wait()
}

func (c Certificate) keepReport(ctx context.Context) {
	alive := flock.New(path(c.Files, aliveSuffix), flock.SetFlag(os.O_CREATE|os.O_RDWR))
	defer func() { _ = alive.Close() }()
	_, _ = alive.TryLockContext(ctx, 10*time.Millisecond)
	for {
		statusChanged := c.Manager.StatusChanged()
		report := newReport(c.Manager.Status(), c.Window)
		var problemChanged <-chan struct{}
		if c.Problem != nil {
			var problem error
			if problemChanged, problem = c.Problem(); problem != nil {
				report.Problem = problem.Error()
			}
		}
		if data, err := json.Marshal(report); err == nil {
			_ = disk.Writer{Volatile: true}.WriteFile(path(c.Files, reportSuffix), data, 0o600)
		}
		if ctx.Err() != nil {
			return
		}
		select {
		case <-ctx.Done():
		case <-statusChanged:
		case <-problemChanged:
		}
		wallclock.Sleep(ctx, reportDelay)
	}
}

func newReport(s manager.Status, window jitter.Window) Report {
	report := Report{
		State: s.State, Reason: s.Reason, Summary: s.String(),
		Threshold: window.Threshold, Spread: window.Spread, Updated: time.Now().UTC().Truncate(time.Second),
	}
	for _, outcome := range []csr.Outcome{csr.Denied, csr.Failed, csr.Foreign, csr.BadAnswer} {
		report.Refusals += s.Failures[manager.Cause(outcome)]
	}
	report.Refusals += s.Failures[manager.MissingNames]
	return report
}
