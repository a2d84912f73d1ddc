package main

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/certrotor/certrotor/internal/cluster/fleet"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/internal/wallclock"
)

const (
	// exportPeriod is the time between the exporter's lists of CSRs, and between its probes.
	exportPeriod = 2 * time.Minute
	// exportedCAs bounds the series of a metric with a label for the CA, which any node can make up.
	exportedCAs = 16
)

// export serves the fleet's metrics until ctx ends.
func (c *fleetStatusCommand) export(ctx context.Context) error {
	view, err := fleet.NewView(c.operator.restConfig, c.selector)
	if err != nil {
		return err
	}
	serve, err := c.monitor.listen(c.log, view.Err, newFleetCollector(view, c.gates, c.clusterCertificates))
	if err != nil {
		return err
	}
	investigate := func(ctx context.Context) error {
		for ctx.Err() == nil {
			if changed := view.Changed(); view.Err() != nil {
				latest.Await(ctx, changed)
				continue
			}
			c.runProbes(ctx, view)
			c.readCSRs(ctx, view)
			c.readCluster(ctx, view)
			wallclock.Sleep(ctx, exportPeriod)
		}
		return nil
	}
	return runTasks(ctx, serve, investigate, func(ctx context.Context) error {
		var fault retry.Fault
		view.Follow(ctx, func() bool {
			if fault.IsNew(view.Err()) {
				c.log.Warn("will try again", "error", fault.Err())
			}
			return true
		})
		return nil
	})
}

// A fleetCollector judges the Nodes at each scrape, and sends no request for it.
type fleetCollector struct {
	view    *fleet.View
	gates   fleet.Gates
	cluster func() []fleet.ClusterCertificate
	descs   []*prometheus.Desc

	current, nodes, unmet, trusting, issuedBy, unhealthy, condition, rotation, expiry *prometheus.Desc
	clusterExpiry, clusterHealthy, selfSigned                                         *prometheus.Desc
}

func newFleetCollector(view *fleet.View, gates fleet.Gates, cluster func() []fleet.ClusterCertificate) *fleetCollector {
	c := &fleetCollector{view: view, gates: gates, cluster: cluster}
	gauge := func(name, help string, labels ...string) *prometheus.Desc {
		c.descs = append(c.descs, prometheus.NewDesc("certrotor_fleet_"+name, help, labels, nil))
		return c.descs[len(c.descs)-1]
	}
	c.current = gauge("watch_healthy", "1 while the Nodes are being followed. At 0 the other metrics go by the last reports that were read.")
	c.nodes = gauge("nodes", "Nodes by the worst that is true of them.", "state")
	c.unmet = gauge("noncompliant_nodes", "Nodes that fail --trusts or --issued-by. Absent without those.")
	c.trusting = gauge("trusting_nodes", "Nodes that trust the CA with this key ID.", "ca")
	c.issuedBy = gauge("issued_nodes", "Nodes with a client or serving certificate from the CA with this key ID.", "ca")
	c.unhealthy = gauge("node_unhealthy", "1 for each node that is not healthy.", "node", "state")
	c.condition = gauge("node_condition", "1 for each condition of a node that does not hold.", "node", "type", "reason", "message")
	c.rotation = gauge("node_rotation_timestamp_seconds", "The first deadline of a node's certificates.", "node")
	c.expiry = gauge("node_expiry_timestamp_seconds", "The first expiry of a node's certificates.", "node")
	c.clusterExpiry = gauge("cluster_expiry_timestamp_seconds", "The end of each CA and API server's certificate, and of each caBundle that ends soon.", "kind", "name")
	c.clusterHealthy = gauge("cluster_healthy", "0 if one of those ends soon, or could not be checked.", "kind", "name")
	c.selfSigned = gauge("self_signed_nodes", "Nodes whose kubelet serves a self-signed certificate. It needs --probe.")
	return c
}

func (c *fleetCollector) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range c.descs {
		out <- desc
	}
}

func (c *fleetCollector) Collect(out chan<- prometheus.Metric) {
	report := func(desc *prometheus.Desc, value int64, labels ...string) {
		out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, float64(value), labels...)
	}
	nodes, err := c.view.Nodes()
	if err == nil {
		report(c.current, 1)
	} else {
		report(c.current, 0)
	}
	if err != nil && len(nodes) == 0 {
		return
	}
	findings := fleet.Judge(nodes, c.gates, time.Now())
	tally := fleet.Count(findings)
	for _, state := range fleet.States() {
		report(c.nodes, int64(tally.States[state]), string(state))
	}
	report(c.selfSigned, int64(tally.SelfSigned))
	for _, cert := range c.cluster() {
		if cert.Problem == "" {
			report(c.clusterHealthy, 1, cert.Kind, cert.Name)
		} else {
			report(c.clusterHealthy, 0, cert.Kind, cert.Name)
		}
		if !cert.NotAfter.IsZero() {
			report(c.clusterExpiry, cert.NotAfter.Unix(), cert.Kind, cert.Name)
		}
	}
	if c.gates.Any() {
		report(c.unmet, int64(tally.Unmet))
	}
	for desc, counts := range map[*prometheus.Desc]map[string]int{c.trusting: tally.Trusting, c.issuedBy: tally.IssuedBy} {
		for _, id := range commonest(counts, exportedCAs) {
			report(desc, int64(counts[id]), id)
		}
	}
	for _, f := range findings {
		if f.State != fleet.Healthy {
			report(c.unhealthy, 1, f.Name, string(f.State))
		}
		for _, unmet := range f.Conditions {
			report(c.condition, 1, f.Name, unmet.Type, unmet.Reason, unmet.Message)
		}
		if !f.NotAfter.IsZero() {
			report(c.rotation, f.RotateAt.Unix(), f.Name)
			report(c.expiry, f.NotAfter.Unix(), f.Name)
		}
	}
}

// commonest returns up to limit keys, those with the highest counts.
func commonest(counts map[string]int, limit int) []string {
	keys := slices.SortedFunc(maps.Keys(counts), func(a, b string) int { return cmp.Or(counts[b]-counts[a], cmp.Compare(a, b)) })
	return keys[:min(len(keys), limit)]
}
