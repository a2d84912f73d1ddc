package metrics_test

import (
	"crypto/x509"
	"errors"
	"fmt"
	"maps"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/metrics"
	"github.com/certrotor/certrotor/node"
)

// nonZero returns the samples that are not zero, each named with its label values.
func nonZero(collector prometheus.Collector) map[string]float64 {
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(collector)
	samples := map[string]float64{}
	for _, family := range testpki.Must(registry.Gather()) {
		for _, sample := range family.GetMetric() {
			name := strings.TrimPrefix(family.GetName(), "certrotor_")
			for _, label := range sample.GetLabel() {
				name += " " + label.GetValue()
			}
			if value := sample.GetGauge().GetValue() + sample.GetCounter().GetValue(); value != 0 {
				samples[name] = value
			}
		}
	}
	return samples
}

func TestCertificate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		now := time.Now().Unix()
		status := manager.Status{
			Certificate: &x509.Certificate{NotBefore: time.Unix(now-10, 0), NotAfter: time.Unix(now+90, 0)}, RotateAt: time.Unix(now+70, 0),
			Request: "r", Since: time.Unix(now-5, 0),
			Rotations: map[manager.Reason]int{manager.Due: 2}, Failures: map[manager.Cause]int{"denied": 3},
		}
		collector := metrics.Certificate("a", func() manager.Status { return status })
		want := map[string]float64{
			"certificate_valid a": 1, "certificate_store_healthy a": 1, "certificate_pending_seconds a": 5,
			"certificate_start_timestamp_seconds a": float64(now - 10), "certificate_expiry_timestamp_seconds a": float64(now + 90),
			"certificate_rotation_timestamp_seconds a": float64(now + 70),
			"certificate_rotations_total a due":        2, "certificate_failures_total denied a": 3,
		}
		if got := nonZero(collector); !maps.Equal(got, want) {
			t.Errorf("got %v", got)
		}
		if time.Sleep(90 * time.Second); nonZero(collector)["certificate_valid a"] != 0 {
			t.Error("valid after expiry")
		}
		if status = (manager.Status{StoreErr: errors.New("full")}); len(nonZero(collector)) > 0 {
			t.Errorf("with no certificate: %v", nonZero(collector))
		}
	})
}

func TestNode(t *testing.T) {
	got := nonZero(metrics.Node(func() node.Status { return node.Status{WatchErr: errors.New("down")} }))
	if !maps.Equal(got, map[string]float64{"node_kubeconfig_healthy": 1}) {
		t.Errorf("got %v", got)
	}
}

func Example() {
	status := func() manager.Status { return manager.Status{} } // a Manager's Status method
	registry := prometheus.NewRegistry()
	registry.MustRegister(metrics.Certificate("serving", status))
	families, err := registry.Gather()
	fmt.Println(families[0].GetName(), err)
	// Output: certrotor_certificate_failures_total <nil>
}
