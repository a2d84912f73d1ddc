package agent

import (
	"context"
	"path/filepath"
	"slices"
	"time"

	"github.com/certrotor/certrotor/health"
	"github.com/certrotor/certrotor/internal/agent/control"
	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/filewatch"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/store"
)

// reportDelay keeps a report's writes out of a rotation's way.
const reportDelay = 200 * time.Millisecond

// homeFiles places an entry's report in the Agent's Dir.
func (a *Agent) homeFiles(name string) store.Config { return store.Config{Dir: a.dir, Prefix: name} }

// A reportFile is one file behind the command status.
type reportFile struct {
	*control.Reporter
	report func(health.Conditions) control.Report
}

// addReports has the entry keep a report for each of its certificates, or for its bundle.
func (in *instance) addReports(config entryConfig) {
	var files []reportFile
	for _, c := range in.certificates {
		// The pointer comes first, since the other folder may hang.
		if home := in.agent.homeFiles(c.files.Prefix); !disk.SamePath(home.Dir, c.files.Dir) {
			pointer := control.Report{Kind: control.Redirect}
			pointer.Dir, _ = filepath.Abs(c.files.Dir)
			files = append(files, reportFile{control.NewReporter(home), func(health.Conditions) control.Report { return pointer }})
		}
		files = append(files, reportFile{control.NewReporter(c.files), c.report})
	}
	if _, isTrust := config.(Trust); isTrust {
		files = append(files, reportFile{control.NewReporter(in.agent.homeFiles(config.entryName())), func(all health.Conditions) control.Report {
			return control.Report{Kind: control.Bundle, Summary: "keeping a CA bundle", Conditions: all.Unmet(health.Attention)}
		}})
	}
	var hasRun bool
	var last health.Conditions
	write := func() {
		for _, c := range in.certificates {
			c.check()
		}
		all := in.conditions(nil)
		if !slices.Equal(all, last) { // The time alone can change a condition.
			last = all
			in.agent.changed.Send()
		}
		for _, file := range files {
			file.Write(file.report(all))
		}
	}
	in.add(&part{
		run: func(ctx context.Context) error {
			for hasRun = true; ctx.Err() == nil; {
				write()
				select {
				case <-in.changed:
					wallclock.Sleep(ctx, reportDelay)
				case <-time.After(wallclock.FilePoll):
				case <-ctx.Done():
				}
			}
			return nil
		},
		close: func() {
			if hasRun {
				write()
			}
			for _, file := range files {
				file.Close()
			}
		},
	})
}

func (c *certificate) report(all health.Conditions) control.Report {
	status := c.manager.Status()
	report := control.Describe(status, c.window)
	report.Conditions = slices.DeleteFunc(all.Unmet(health.Attention), func(condition health.Condition) bool {
		return condition.Certificate != "" && condition.Certificate != c.name
	})
	if c.secret.Name != "" {
		report.Secret = control.DescribeSecret(c.secret.String(), status)
	}
	return report
}

// takeRenewRequests serves the command renew in the Agent's Dir until ctx ends.
// One watcher serves all certificates there, since a user may have only 128 on Linux.
func (a *Agent) takeRenewRequests(ctx context.Context) {
	for ctx.Err() == nil {
		watchCtx, stop := context.WithCancel(ctx)
		updated := a.entries.Changed()
		go func() {
			latest.Await(watchCtx, updated)
			stop()
		}()
		// The poll finds the requests for a certificate that opens later.
		var paths []string
		for c := range a.certificates() {
			if c.files.Dir == a.dir && a.dir != "" {
				paths = append(paths, control.RenewPath(c.files))
			}
		}
		for range filewatch.Wakeups(watchCtx, filewatch.DefaultPoll, paths...) {
			for c := range a.certificates() {
				if c.files.Dir == a.dir {
					control.TakeRenewRequest(c.files, c.manager.Renew)
				}
			}
		}
	}
}

// pollRenewRequests is for a certificate in another folder, which may be on a mount that hangs.
func (c *certificate) pollRenewRequests(ctx context.Context) error {
	for ctx.Err() == nil {
		control.TakeRenewRequest(c.files, c.manager.Renew)
		wallclock.Sleep(ctx, time.Second)
	}
	return nil
}
