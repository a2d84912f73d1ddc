// Package metrics turns the status of certrotor's parts into Prometheus
// metrics. Each collector reads a status when it is scraped, and does no other work.
package metrics

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// A collector describes a fixed set of metrics, and reads them on demand.
type collector struct {
	labels prometheus.Labels
	descs  []*prometheus.Desc
	read   func(sample)
}

// A sample reports one value of a metric.
type sample func(m metric, value float64, labels ...string)

type metric struct {
	desc *prometheus.Desc
	kind prometheus.ValueType
}

func (c *collector) gauge(name, help string, labels ...string) metric {
	return c.declare(prometheus.GaugeValue, name, help, labels)
}

func (c *collector) counter(name, help string, labels ...string) metric {
	return c.declare(prometheus.CounterValue, name, help, labels)
}

func (c *collector) declare(kind prometheus.ValueType, name, help string, labels []string) metric {
	desc := prometheus.NewDesc("certrotor_"+name, help, labels, c.labels)
	c.descs = append(c.descs, desc)
	return metric{desc, kind}
}

func (c *collector) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range c.descs {
		out <- desc
	}
}

func (c *collector) Collect(out chan<- prometheus.Metric) {
	c.read(func(m metric, value float64, labels ...string) {
		result, err := prometheus.NewConstMetric(m.desc, m.kind, value, labels...)
		if err != nil {
			result = prometheus.NewInvalidMetric(m.desc, err)
		}
		out <- result
	})
}

func timestamp(t time.Time) float64 { return float64(t.UnixMilli()) / 1000 }

func oneIf(condition bool) float64 {
	if condition {
		return 1
	}
	return 0
}
