package agent

import "github.com/prometheus/client_golang/prometheus"

// Metrics returns a collector for every entry, also those that [Agent.Update] adds later.
func (a *Agent) Metrics() prometheus.Collector { return collector{a} }

type collector struct{ agent *Agent }

// Describe sends nothing, which lets the set of metrics change.
func (collector) Describe(chan<- *prometheus.Desc) {}

func (c collector) Collect(out chan<- prometheus.Metric) {
	for _, e := range *c.agent.entries.Load() {
		labelled(e.config.entryName(), health("agent_entry_ready", "1 if the entry is ready.", e.ready)).Collect(out)
		if p := e.parts.Load(); p != nil {
			for _, newCollector := range p.metrics {
				newCollector(c.agent.label(e)).Collect(out)
			}
		}
	}
}

// health is 1 while check returns nil, and else 0.
func health(name, help string, check func() error) prometheus.Collector {
	return prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: "certrotor_" + name, Help: help}, func() float64 {
		if check() != nil {
			return 0
		}
		return 1
	})
}

func labelled(name string, c prometheus.Collector) prometheus.Collector {
	if name == "" {
		return c
	}
	return prometheus.WrapCollectorWith(prometheus.Labels{"name": name}, c)
}
