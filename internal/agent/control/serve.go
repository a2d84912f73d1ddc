package control

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"sync"
	"time"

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
	// Problems return faults outside the manager.
	Problems []func() error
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
	alive, file := disk.NewLock(path(c.Files, aliveSuffix)), path(c.Files, reportSuffix)
	defer func() { _ = alive.Release() }()
	for last, written := false, (Report{}); ; last = ctx.Err() != nil {
		// A reader holds the lock for a moment only.
		for errors.Is(alive.Hold(), disk.ErrLocked) && wallclock.Sleep(ctx, 10*time.Millisecond) {
		}
		statusChanged, report := c.Manager.StatusChanged(), c.report()
		if _, err := os.Stat(file); err != nil || report != written {
			dated := report
			dated.Updated = time.Now().UTC().Truncate(time.Second)
			if data, err := json.Marshal(dated); err == nil && (disk.Writer{Volatile: true}).WriteFile(file, data, 0o600) == nil {
				written = report
			}
		}
		if last {
			return
		}
		select {
		case <-ctx.Done():
		case <-statusChanged:
			wallclock.Sleep(ctx, reportDelay)
		case <-time.After(wallclock.FilePoll):
		}
	}
}

func (c Certificate) report() Report {
	s := c.Manager.Status()
	report := Report{
		State: s.State, Reason: s.Reason, Summary: s.String(), Refusals: s.Failures[manager.MissingNames],
		Threshold: c.Window.Threshold, Spread: c.Window.Spread,
	}
	for _, outcome := range []csr.Outcome{csr.Denied, csr.Failed, csr.Foreign, csr.BadAnswer} {
		report.Refusals += s.Failures[manager.Cause(outcome)]
	}
	var problems error
	for _, problem := range c.Problems {
		problems = errors.Join(problems, problem())
	}
	if problems != nil {
		report.Problem = problems.Error()
	}
	return report
}
