package metrics

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/node"
)

// Certificate reports on a manager: pass its Status method. The name, such as
// "client" or "serving", becomes the label "name".
func Certificate(name string, status func() manager.Status) prometheus.Collector {
	c := &collector{labels: prometheus.Labels{"name": name}}
	valid := c.gauge("certificate_valid", "1 if there is a certificate whose chain has not expired, and whose key can sign.")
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
		report(valid, oneIf(s.Certificate != nil && s.KeyErr == nil && time.Now().Before(s.Certificate.NotAfter)))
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
