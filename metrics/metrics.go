// Package metrics turns the status of certrotor's parts into Prometheus
// metrics. Each collector reads a status when it is scraped, and does no other work.
package metrics

import (
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/certrotor/certrotor/approver"
	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/node"
	"github.com/certrotor/certrotor/reload"
	"github.com/certrotor/certrotor/trust"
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

// Certificate reports on a manager: pass its Status method. The name, such as
// "client" or "serving", becomes the label "name".
func Certificate(name string, status func() manager.Status) prometheus.Collector {
	c := &collector{labels: prometheus.Labels{"name": name}}
	valid := c.gauge("certificate_valid", "1 if there is a certificate whose chain is valid and accepted, and whose key can sign.")
	start := c.gauge("certificate_start_timestamp_seconds", "When the certificate became valid.")
	expiry := c.gauge("certificate_expiry_timestamp_seconds", "When the certificate expires.")
	rotation := c.gauge("certificate_rotation_timestamp_seconds", "When the certificate is to be replaced.")
	pending := c.gauge("certificate_pending_seconds", "The age of the request that has no answer, or 0.")
	stored := c.gauge("certificate_store_healthy", "0 while a write to the store fails.")
	rotations := c.counter("certificate_rotations_total", "New certificates, by why they were needed.", "reason")
	failures := c.counter("certificate_failures_total", "Failures, by cause.", "cause")
	c.read = func(report sample) {
		s, age := status(), time.Duration(0)
		if s.Request != "" {
			age = max(0, time.Since(s.Since))
		}
		report(valid, oneIf(s.Certificate != nil && s.KeyErr == nil && s.Reason != manager.NotYetValid && s.Reason != manager.Rejected && time.Now().Before(s.Certificate.NotAfter)))
		report(pending, age.Seconds())
		report(stored, oneIf(s.StoreErr == nil))
		if s.Certificate != nil {
			report(start, timestamp(s.Certificate.NotBefore))
			report(expiry, timestamp(s.Certificate.NotAfter))
			report(rotation, timestamp(s.RotateAt))
		}
		// Every series starts at zero, or increase() would miss its first step.
		for _, reason := range []manager.Reason{
			manager.Missing, manager.Expired, manager.NotYetValid, manager.Bootstrapped, manager.Rejected,
			manager.Changed, manager.Forced, manager.Due, manager.Incomplete, manager.Resumed,
		} {
			report(rotations, float64(s.Rotations[reason]), string(reason))
		}
		for _, cause := range []manager.Cause{
			manager.APIError, manager.MissingNames, manager.StoreError, manager.DamagedStore, manager.Cause(csr.Denied),
			manager.Cause(csr.Failed), manager.Cause(csr.Deleted), manager.Cause(csr.Foreign), manager.Cause(csr.BadAnswer),
			manager.KeyError, manager.Cause(csr.Renamed),
		} {
			report(failures, float64(s.Failures[cause]), string(cause))
		}
	}
	return c
}

// Node reports what the collectors of a node's two certificates leave out: pass its Status method.
func Node(status func() node.Status) prometheus.Collector {
	c := new(collector)
	watch := c.gauge("node_watch_healthy", "1 while the Node object is being followed.")
	kubeconfig := c.gauge("node_kubeconfig_healthy", "0 while a write of the kubeconfig fails.")
	c.read = func(report sample) {
		s := status()
		report(watch, oneIf(s.WatchErr == nil))
		report(kubeconfig, oneIf(s.KubeconfigErr == nil))
	}
	return c
}

// Reload reports on a key pair or a CA pool: pass its Status method. The name,
// such as "serving" or "client-ca", becomes the label "name".
func Reload(name string, status func() reload.Status) prometheus.Collector {
	c := &collector{labels: prometheus.Labels{"name": name}}
	loads := c.counter("reload_loads_total", "Contents taken into use, the first included.")
	failures := c.counter("reload_failures_total", "Faults found in the files. One that lasts counts once.")
	healthy := c.gauge("reload_healthy", "1 if the files can be used as they are now.")
	loaded := c.gauge("reload_last_load_timestamp_seconds", "When the content in use was read.")
	expiry := c.gauge("reload_expiry_timestamp_seconds", "When the certificate, or the pool's longest-lived CA, expires.")
	c.read = func(report sample) {
		s := status()
		report(loads, float64(s.Loads))
		report(failures, float64(s.Failures))
		report(healthy, oneIf(s.Err == nil))
		if s.Loads > 0 {
			report(loaded, timestamp(s.LoadedAt))
			report(expiry, timestamp(s.NotAfter))
		}
	}
	return c
}

// Trust reports on a trust.Syncer or a trust.Webhook: pass its Status method.
func Trust(status func() trust.Status) prometheus.Collector { return trustOn(new(collector), status) }

// NamedTrust is [Trust] with the label "name", for a program that has several.
func NamedTrust(name string, status func() trust.Status) prometheus.Collector {
	return trustOn(&collector{labels: prometheus.Labels{"name": name}}, status)
}

func trustOn(c *collector, status func() trust.Status) prometheus.Collector {
	cas := c.gauge("trust_bundle_certificates", "CAs in the bundle; 0 until every source has been good once.")
	expiry := c.gauge("trust_bundle_expiry_timestamp_seconds", "When the bundle's longest-lived CA expires.")
	sources := trustEndpoints(c, "source", c.counter("trust_source_loads_total", "Contents taken from the source, the first included.", "source"))
	targets := trustEndpoints(c, "target", c.counter("trust_target_writes_total", "Writes to the target.", "target"))
	c.read = func(report sample) {
		s := status()
		report(cas, float64(s.CAs))
		if s.CAs > 0 {
			report(expiry, timestamp(s.NotAfter))
		}
		sources(report, s.Sources)
		targets(report, s.Targets)
	}
	return c
}

func trustEndpoints(c *collector, role string, changes metric) func(sample, []trust.EndpointStatus) {
	healthy := c.gauge("trust_"+role+"_healthy", "1 if the "+role+" is good now.", role)
	failures := c.counter("trust_"+role+"_failures_total", "Faults of the "+role+". One that lasts counts once.", role)
	good := c.gauge("trust_"+role+"_last_good_timestamp_seconds", "When the "+role+" was last found good.", role)
	return func(report sample, endpoints []trust.EndpointStatus) {
		for _, e := range endpoints {
			name := strings.ToValidUTF8(e.Name, "\ufffd")
			report(changes, float64(e.Changes), name)
			report(healthy, oneIf(e.Err == nil), name)
			report(failures, float64(e.Failures), name)
			if !e.GoodAt.IsZero() {
				report(good, timestamp(e.GoodAt), name)
			}
		}
	}
}

// Approver returns the collector for an approver. Pass it the Status method of an approver.Approver.
func Approver(status func() approver.Status) prometheus.Collector {
	return approverOn(new(collector), "NodeOwnsNames", status)
}

// CustomApprover is [Approver] with the label "signer", for one that decides a custom signer's CSRs.
func CustomApprover(signer string, status func() approver.Status) prometheus.Collector {
	return approverOn(&collector{labels: prometheus.Labels{"signer": signer}}, "NamesAllowed", status)
}

func approverOn(c *collector, approval string, status func() approver.Status) prometheus.Collector {
	var (
		ready    = c.gauge("approver_ready", "1 while the approver has a complete picture of the cluster, and judges requests.")
		nodes    = c.gauge("approver_nodes", "Nodes that the approver knows.")
		pins     = c.gauge("approver_pins", "Pinned hosts that the approver knows.")
		clones   = c.gauge("approver_cloned_hosts", "Pinned hosts whose key a second machine has used.")
		pending  = c.gauge("approver_pending_requests", "Requests that nobody has decided.")
		oldest   = c.gauge("approver_oldest_pending_timestamp_seconds", "When the oldest undecided request was created. Absent if there is none.")
		waiting  = c.gauge("approver_waiting_requests", "Undecided requests whose last verdict is to wait.", "reason")
		verdicts = c.counter("approver_verdicts_total", "Verdicts, with those that a dry run or never-deny mode withholds.", "verdict", "reason")
		failures = c.counter("approver_write_failures_total", "Failed writes of a verdict or to a pin. Losing to another replica is not one.")
	)
	c.read = func(report sample) {
		now := status()
		report(ready, oneIf(now.Err == nil))
		report(nodes, float64(now.Nodes))
		report(pins, float64(now.Pins))
		report(clones, float64(now.Clones))
		report(pending, float64(now.Pending))
		if !now.OldestPending.IsZero() {
			report(oldest, timestamp(now.OldestPending))
		}
		for reason, count := range now.Waiting {
			report(waiting, float64(count), reason)
		}
		report(verdicts, float64(now.Approvals), "approve", approval)
		for reason, count := range now.ClientApprovals {
			report(verdicts, float64(count), "approve", reason)
		}
		if len(now.ClientApprovals) > 0 {
			report(verdicts, float64(now.FirstUses), "pin", "FirstUse")
		}
		for reason, count := range now.Denials {
			report(verdicts, float64(count), "deny", reason)
		}
		for reason, count := range now.Waits {
			report(verdicts, float64(count), "wait", reason)
		}
		report(failures, float64(now.WriteFailures))
	}
	return c
}
