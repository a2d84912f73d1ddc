package agent

import (
	"context"
	"crypto/tls"
	"fmt"
	"iter"
	"path/filepath"
	"slices"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/certrotor/certrotor/health"
	"github.com/certrotor/certrotor/internal/agent/control"
	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/filewatch"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/store"
)

// Conditions returns those of every entry. A message starts with its entry's name, unless that is the main entry.
func (a *Agent) Conditions() health.Conditions { return a.conditions(nil) }

func (a *Agent) conditions(except *part) (all health.Conditions) {
	for _, e := range *a.entries.Load() {
		for _, c := range e.instance.Load().conditions(except) {
			if label := a.label(e); label != "" && c.Message != "" {
				c.Message = label + ": " + c.Message
			}
			all = append(all, c)
		}
	}
	return all
}

// Ready returns nil if every entry has a valid certificate or bundle, and it is in
// the files of its [Output]. Otherwise it says why not, for each entry.
func (a *Agent) Ready() error { return a.Conditions().Err(health.Readiness) }

// Status returns a snapshot of each certificate by its name. Those of the Node are "client" and "serving".
func (a *Agent) Status() map[string]manager.Status {
	all := map[string]manager.Status{}
	for c := range a.certificates() {
		all[c.name] = c.manager.Status()
	}
	return all
}

// StatusChanged returns a channel that is closed soon after [Agent.Status] or [Agent.Conditions] next changes.
func (a *Agent) StatusChanged() <-chan struct{} { return a.statusChanged.Changed() }

// Current returns the named certificate, or else says why there is no valid one.
// It never waits, so a TLS handshake may call it.
func (a *Agent) Current(name string) (*tls.Certificate, error) {
	m, err := a.manager(name)
	if err != nil {
		return nil, err
	}
	return m.GetCertificate(nil)
}

// A Source is one of an Agent's certificates, for packages reload and transport. It outlasts an [Agent.Update].
type Source struct {
	agent *Agent
	name  string
}

// Source returns the named certificate, which need not exist yet.
func (a *Agent) Source(name string) Source { return Source{a, name} }

// Current returns nil while there is no valid certificate.
func (s Source) Current() *tls.Certificate {
	pair, _ := s.agent.Current(s.name)
	return pair
}

// GetCertificate is for [tls.Config.GetCertificate].
func (s Source) GetCertificate(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	return s.agent.Current(s.name)
}

// GetClientCertificate is for [tls.Config.GetClientCertificate].
func (s Source) GetClientCertificate(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
	return s.agent.Current(s.name)
}

// Renew asks for the named certificate anew, whatever its deadline.
func (a *Agent) Renew(name string) error {
	m, err := a.manager(name)
	if err == nil {
		m.Renew()
	}
	return err
}

// certificates yields every certificate of the entries that are open.
func (a *Agent) certificates() iter.Seq[*certificate] {
	return func(yield func(*certificate) bool) {
		for _, e := range *a.entries.Load() {
			for _, c := range e.instance.Load().certificates {
				if !yield(c) {
					return
				}
			}
		}
	}
}

func (a *Agent) manager(name string) (*manager.Manager, error) {
	for c := range a.certificates() {
		if c.name == name {
			return c.manager, nil
		}
	}
	return nil, fmt.Errorf("the agent keeps no certificate named %q now", name)
}

// label is empty for the main entry, and for an only one.
func (a *Agent) label(e *entry) string {
	if isMain(e.config) || len(*a.entries.Load()) == 1 {
		return ""
	}
	return e.config.entryName()
}

// Metrics returns a collector for every entry, also those that [Agent.Update] adds later.
func (a *Agent) Metrics() prometheus.Collector { return collector{a} }

type collector struct{ agent *Agent }

// Describe sends nothing, which lets the set of metrics change.
func (collector) Describe(chan<- *prometheus.Desc) {}

func (c collector) Collect(out chan<- prometheus.Metric) {
	ready := prometheus.NewDesc("certrotor_agent_entry_ready", "1 if the entry is ready.", []string{"name"}, nil)
	met := prometheus.NewDesc("certrotor_agent_condition", "1 if the entry's conditions of this type are true.", []string{"name", "type"}, nil)
	for _, e := range *c.agent.entries.Load() {
		name, in := e.config.entryName(), e.instance.Load()
		conditions, byType := in.conditions(nil), map[string]bool{}
		out <- prometheus.MustNewConstMetric(ready, prometheus.GaugeValue, oneIf(len(conditions.Unmet(health.Readiness)) == 0), name)
		for _, condition := range conditions {
			soFar, seen := byType[condition.Type]
			byType[condition.Type] = (soFar || !seen) && condition.State == health.True
		}
		for kind, isTrue := range byType {
			out <- prometheus.MustNewConstMetric(met, prometheus.GaugeValue, oneIf(isTrue), name, kind)
		}
		for _, p := range in.parts {
			if p.collector != nil {
				p.collector(c.agent.label(e)).Collect(out)
			}
		}
	}
}

func oneIf(isTrue bool) float64 {
	if isTrue {
		return 1
	}
	return 0
}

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
	if len(in.certificates) == 0 {
		summary := "keeping a CA bundle"
		if pair, ok := config.(KeyPair); ok {
			summary = "following " + pair.CertFile
		}
		files = append(files, reportFile{control.NewReporter(in.agent.homeFiles(config.entryName())), func(all health.Conditions) control.Report {
			return control.Report{Kind: control.Bundle, Summary: summary, Conditions: all.Unmet(health.Attention)}
		}})
	}
	var hasRun bool
	var last health.Conditions
	var hanging atomic.Bool
	write := func() {
		defer func() {
			if hanging.Swap(false) {
				in.noteChange()
			}
		}()
		defer disk.IfHanging(func(err error) {
			in.agent.log.Error("the entry hangs", "entry", config.entryName(), "error", err)
			hanging.Store(true)
			in.agent.changed.Send()
		})()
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
		conditions: func() health.Conditions {
			if hanging.Load() {
				return health.Conditions{health.Check(health.Writable, health.Readiness, "Hanging", disk.ErrHanging)}
			}
			return nil
		},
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
	if c.issuer != nil {
		report.TrustedBy, _ = c.issuer.check(nil, nil)
		report.Signer = c.issuer.signer
	}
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
