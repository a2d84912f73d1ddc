package agent

import (
	"crypto/tls"
	"fmt"
	"iter"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/certrotor/certrotor/health"
	"github.com/certrotor/certrotor/manager"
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

func labelled(name string, c prometheus.Collector) prometheus.Collector {
	if name == "" {
		return c
	}
	return prometheus.WrapCollectorWith(prometheus.Labels{"name": name}, c)
}
