//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"os/exec"
	"strings"
	"testing"

	"github.com/certrotor/certrotor/internal/test/controlplane"
	"github.com/certrotor/certrotor/internal/test/testfiles"
)

// The fleet has a node whose hook fails, so that every panel has something to show.
func TestEachPanelOfTheDashboardGetsData(t *testing.T) {
	f, dir, exporter, prometheus := newFleet(t, controlplane.Options{}), t.TempDir(), controlplane.FreeAddr(), controlplane.FreeAddr()
	f.approveServing(t)
	f.newMachine(t, "localhost").boot("--report", "--exec", "false")
	start(t, "fleet", "status", "--kubeconfig", f.AdminKubeconfig, "--metrics-addr", exporter)
	testfiles.Write(dir+"/config.yaml", fmt.Appendf(nil, `scrape_configs: [{job_name: fleet, scrape_interval: 1s, static_configs: [{targets: [%q]}]}]`, exporter))
	controlplane.StartProcess(t, exec.Command("prometheus", "--config.file", dir+"/config.yaml", "--storage.tsdb.path", dir, "--web.listen-address", prometheus))
	var dashboard struct {
		Panels []struct {
			Title   string
			Targets []struct{ Expr string }
		}
	}
	if check(t, json.Unmarshal(testfiles.Read("../deploy/grafana/fleet.json"), &dashboard)); len(dashboard.Panels) == 0 {
		t.Fatal("the dashboard has no panel")
	}
	for _, panel := range dashboard.Panels {
		controlplane.Await(t, "data for "+panel.Title, func() bool {
			out, _ := exec.Command("promtool", "query", "instant", "http://"+prometheus, strings.ReplaceAll(panel.Targets[0].Expr, "$job", "fleet")).Output()
			return strings.Contains(string(out), "=>")
		})
	}
}
