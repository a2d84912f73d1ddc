package metrics_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/metrics"
	"github.com/certrotor/certrotor/trust"
)

// wantSamples compares all samples, each as "name label-values value" without the name's prefix.
func wantSamples(t *testing.T, prefix string, collectors []prometheus.Collector, want ...string) {
	t.Helper()
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(collectors...)
	var got []string
	for _, family := range testpki.Must(registry.Gather()) {
		for _, sample := range family.Metric {
			line := strings.TrimPrefix(family.GetName(), prefix)
			for _, label := range sample.Label {
				line += " " + label.GetName() + "=" + label.GetValue()
			}
			got = append(got, fmt.Sprint(line, " ", sample.Gauge.GetValue()+sample.Counter.GetValue()))
		}
	}
	if diff := cmp.Diff(slices.Sorted(slices.Values(want)), slices.Sorted(slices.Values(got))); diff != "" {
		t.Error(diff)
	}
}

func TestTrust(t *testing.T) {
	var status trust.Status
	collectors := []prometheus.Collector{metrics.Trust(func() trust.Status { return status })}
	wantSamples(t, "certrotor_trust_", collectors, "bundle_certificates 0")
	status = trust.Status{
		CAs: 2, NotAfter: time.Unix(900, 0),
		Sources: []trust.EndpointStatus{{Name: "file:\xff", GoodAt: time.Unix(100, 0), Changes: 3, Failures: 4}},
		Targets: []trust.EndpointStatus{{Name: "crd:x", Err: errors.New("refused"), Failures: 5}},
	}
	wantSamples(t, "certrotor_trust_", collectors, "bundle_certificates 2", "bundle_expiry_timestamp_seconds 900",
		"source_healthy source=file:\ufffd 1", "source_last_good_timestamp_seconds source=file:\ufffd 100",
		"source_loads_total source=file:\ufffd 3", "source_failures_total source=file:\ufffd 4",
		"target_healthy target=crd:x 0", "target_writes_total target=crd:x 0", "target_failures_total target=crd:x 5")
}
