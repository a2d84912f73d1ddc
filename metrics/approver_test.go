package metrics_test

import (
	"errors"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/prometheus/client_golang/prometheus/testutil"

	"github.com/certrotor/certrotor/approver"
	"github.com/certrotor/certrotor/metrics"
)

func TestApproverReportsItsStatus(t *testing.T) {
	status := approver.Status{
		Nodes: 3, Pins: 6, Clones: 1, FirstUses: 8, ClientApprovals: map[string]uint64{"HostKeyPinned": 9},
		Pending: 2, OldestPending: time.Unix(1700000000, 0), Waiting: map[string]int{"NameInUse": 2},
		Approvals: 7, Denials: map[string]uint64{"WeakKey": 1}, Waits: map[string]uint64{"NameInUse": 4}, WriteFailures: 5,
	}
	collector := metrics.Approver(func() approver.Status { return status })
	wantSamples := func(want string) {
		t.Helper()
		if got := approverSamples(t, collector); got != strings.TrimPrefix(want, "\n") {
			t.Errorf("got:\n%swant:%s", got, want)
		}
	}
	wantSamples(`
certrotor_approver_cloned_hosts 1
certrotor_approver_nodes 3
certrotor_approver_oldest_pending_timestamp_seconds 1.7e+09
certrotor_approver_pending_requests 2
certrotor_approver_pins 6
certrotor_approver_ready 1
certrotor_approver_verdicts_total{reason="FirstUse",verdict="pin"} 8
certrotor_approver_verdicts_total{reason="HostKeyPinned",verdict="approve"} 9
certrotor_approver_verdicts_total{reason="NameInUse",verdict="wait"} 4
certrotor_approver_verdicts_total{reason="NodeOwnsNames",verdict="approve"} 7
certrotor_approver_verdicts_total{reason="WeakKey",verdict="deny"} 1
certrotor_approver_waiting_requests{reason="NameInUse"} 2
certrotor_approver_write_failures_total 5
`)
	if problems, err := testutil.CollectAndLint(collector); err != nil || len(problems) > 0 {
		t.Errorf("lint: %v %v", problems, err)
	}

	status = approver.Status{Err: errors.New("still listing Nodes")}
	wantSamples(`
certrotor_approver_cloned_hosts 0
certrotor_approver_nodes 0
certrotor_approver_pending_requests 0
certrotor_approver_pins 0
certrotor_approver_ready 0
certrotor_approver_verdicts_total{reason="NodeOwnsNames",verdict="approve"} 0
certrotor_approver_write_failures_total 0
`)
}

// approverSamples returns a scrape without its comments.
func approverSamples(t *testing.T, collector prometheus.Collector) (samples string) {
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(collector)
	reply := httptest.NewRecorder()
	promhttp.HandlerFor(registry, promhttp.HandlerOpts{}).ServeHTTP(reply, httptest.NewRequestWithContext(t.Context(), "GET", "/metrics", nil))
	for line := range strings.Lines(reply.Body.String()) {
		if !strings.HasPrefix(line, "#") {
			samples += line
		}
	}
	return samples
}
