package metrics_test

import (
	"errors"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/certrotor/certrotor/metrics"
	"github.com/certrotor/certrotor/reload"
)

func TestReload(t *testing.T) {
	wantSamples(t, "certrotor_reload_", []prometheus.Collector{
		metrics.Reload("pair", func() reload.Status {
			return reload.Status{LoadedAt: time.Unix(100, 0), NotAfter: time.Unix(900, 0), Loads: 3, Failures: 2}
		}),
		metrics.Reload("pool", func() reload.Status { return reload.Status{Err: errors.New("missing"), Failures: 1} }),
	}, "healthy name=pair 1", "loads_total name=pair 3", "failures_total name=pair 2",
		"last_load_timestamp_seconds name=pair 100", "expiry_timestamp_seconds name=pair 900",
		"healthy name=pool 0", "loads_total name=pool 0", "failures_total name=pool 1")
}
