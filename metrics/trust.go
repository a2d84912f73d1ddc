package metrics

import (
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/certrotor/certrotor/trust"
)

// Trust reports on a trust.Syncer or a trust.Webhook: pass its Status method.
func Trust(status func() trust.Status) prometheus.Collector {
	c := new(collector)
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
