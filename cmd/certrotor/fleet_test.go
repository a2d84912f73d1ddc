package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"path/filepath"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/cluster/fleet"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

func TestTheAlertsAndTheDashboardUseTheExportersMetrics(t *testing.T) {
	exported := surface{}
	exported.addMetrics(newFleetCollector(nil, fleet.Gates{}, nil))
	for _, file := range []string{"prometheus/fleet.yaml", "grafana/fleet.json"} {
		for _, name := range regexp.MustCompile(`certrotor_\w+`).FindAllString(string(testfiles.Read("../../deploy/"+file)), -1) {
			if !exported["metric "+name] {
				t.Errorf("%s uses %s", file, name)
			}
		}
	}
}

func TestTheFleetsTableIsShortUnlessNodesFailAGate(t *testing.T) {
	now := time.Now()
	var nodes []fleet.Node
	for i := range 30 {
		expiry := now.Add(time.Duration(i) * 24 * time.Hour)
		certificate := fleet.Certificate{Name: fleet.Client, RotateAt: expiry.Add(-time.Hour), NotAfter: expiry}
		nodes = append(nodes, fleet.Node{Name: fmt.Sprint("worker-", i), Report: &fleet.Report{Certificates: []fleet.Certificate{certificate}}})
	}
	gate := fleet.Gates{Trusts: fleet.CAs{testpki.NewCA("new").TLS.Leaf}}
	for _, c := range []struct {
		gates fleet.Gates
		wide  bool
		rows  int
	}{{fleet.Gates{}, false, 20}, {fleet.Gates{}, true, 30}, {gate, false, 30}} {
		findings := fleet.Judge(nodes, c.gates, now)
		text := renderFleet(findings, c.gates.Any(), c.wide, now)
		if !strings.HasPrefix(text, "30 nodes: 1 expired, 29 healthy. The next expiry is in 24h.") || strings.Count(text, "worker-") != c.rows ||
			!regexp.MustCompile(`WHY\nworker-0 +expired`).MatchString(text) || strings.Count(text, "█") != 2*29 {
			t.Errorf("want %d rows:\n%s", c.rows, text)
		}
		if code := (&fleetStatusCommand{gates: c.gates}).exitCode(findings); code != 3 {
			t.Errorf("exit code %d", code)
		}
	}
}

func TestTheExporterShowsConditionsAndBoundsTheCAs(t *testing.T) {
	cluster := fake.New(fake.Config{})
	for node := range 3 {
		report := fleet.Report{Version: 1, CAs: []string{"common"}, Conditions: []fleet.Condition{{Type: "IssuerValid", Reason: "CAExpiring", Message: "CN=ca ends"}}}
		report.Certificates = []fleet.Certificate{{Name: fleet.Client, RotateAt: time.Now().Add(time.Hour), NotAfter: time.Now().Add(2 * time.Hour)}}
		for i := range 300 {
			report.CAs = append(report.CAs, fmt.Sprint(node, "-", i))
		}
		annotations := map[string]string{fleet.ReportAnnotation: string(testpki.Must(json.Marshal(report)))}
		cluster.SetNode(&corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("n", node), Annotations: annotations}})
	}
	server := cluster.Serve(testpki.Must(net.Listen("tcp", "127.0.0.1:0")))
	defer server.Close()
	view := testpki.Must(fleet.NewView(func() (*rest.Config, error) { return clientcmd.RESTConfigFromKubeConfig(server.AdminKubeconfig()) }, ""))
	view.Follow(t.Context(), func() bool { return false })
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(newFleetCollector(view, fleet.Gates{}, new(fleetStatusCommand).clusterCertificates))
	var text strings.Builder
	for _, family := range testpki.Must(registry.Gather()) {
		for _, metric := range family.GetMetric() {
			text.WriteString(family.GetName())
			for _, label := range metric.GetLabel() {
				text.WriteString(" " + label.GetValue())
			}
			fmt.Fprintln(&text, " =", metric.GetGauge().GetValue())
		}
	}
	for line, want := range map[string]int{
		"fleet_trusting_nodes ": 16, "fleet_trusting_nodes common = 3": 1, "fleet_nodes degraded = 3": 1,
		"fleet_node_condition CN=ca ends n1 CAExpiring IssuerValid = 1": 1,
	} {
		if got := strings.Count(text.String(), line); got != want {
			t.Errorf("%q is there %d times in:\n%s", line, got, &text)
		}
	}
	findings := fleet.Judge(testpki.Must(view.Nodes()), fleet.Gates{}, time.Now())
	table := renderFleet(findings, false, false, time.Now())
	if code := new(fleetStatusCommand).exitCode(findings); code != 2 || !regexp.MustCompile(`n1 +degraded .* CN=ca ends`).MatchString(table) {
		t.Errorf("exit code %d:\n%s", code, table)
	}
}

func TestFleetStatusWaitsForABusyServer(t *testing.T) {
	var calls atomic.Int32
	cluster := fake.New(fake.Config{Fault: func(fake.Call) error {
		if calls.Add(1) == 1 {
			return apierrors.NewTooManyRequests("busy", 1)
		}
		return nil
	}})
	cluster.SetAddresses("n1", "localhost")
	server := cluster.Serve(testpki.Must(net.Listen("tcp", "127.0.0.1:0")))
	defer server.Close()
	path := filepath.Join(t.TempDir(), "kubeconfig")
	testfiles.Write(path, server.AdminKubeconfig())
	status := fleetStatusCommand{fleetFlags: fleetFlags{operator: operatorFlags{kubeconfig: path}}, log: slog.New(slog.DiscardHandler)}
	if err := status.run(t.Context(), io.Discard); !errors.Is(err, exitCode(2)) {
		t.Errorf("got %v, want the exit code for a silent node", err)
	}
}
