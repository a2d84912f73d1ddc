package metrics

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/certrotor/certrotor/reload"
)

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
