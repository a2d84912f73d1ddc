package main

import (
	"fmt"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/certrotor/certrotor/internal/fleet"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

func TestTheAlertsAndTheDashboardUseTheExportersMetrics(t *testing.T) {
	exported := surface{}
	exported.addMetrics(newFleetCollector(nil, fleet.Gates{}))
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
