//go:build e2e

package e2e

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/certrotor/certrotor/internal/test/controlplane"
	"github.com/certrotor/certrotor/internal/test/testfiles"
)

func TestAlertRules(t *testing.T) {
	if out, err := exec.Command("promtool", "test", "rules", "../deploy/prometheus/alerts_test.yaml", "../deploy/prometheus/fleet_test.yaml").CombinedOutput(); err != nil {
		t.Errorf("promtool: %v\n%s", err, out)
	}
}

func TestSystemdUnit(t *testing.T) {
	unit := filepath.Join(t.TempDir(), "certrotor.service")
	testfiles.Write(unit, bytes.ReplaceAll(testfiles.Read("../deploy/systemd/certrotor.service"), []byte("/usr/bin/certrotor"), []byte(binary)))
	// An unknown setting is only a warning, which names the file.
	if out, err := exec.Command("systemd-analyze", "verify", "--man=no", unit).CombinedOutput(); err != nil || bytes.Contains(out, []byte("certrotor.service")) {
		t.Errorf("systemd-analyze verify: %v\n%s", err, out)
	}
	if out, err := exec.Command("systemd-analyze", "security", "--offline=true", "--threshold=20", unit).CombinedOutput(); err != nil {
		t.Errorf("the unit's exposure is above 2.0: %v\n%s", err, out)
	}
}

// Kustomize refuses two bases that hold the same object, and deleting one of them would harm the other.
func TestBasesCombineAndTheChartTakesThemOver(t *testing.T) {
	dir := t.TempDir()
	check(t, os.CopyFS(dir, os.DirFS("../deploy")))
	testfiles.Write(filepath.Join(dir, "kustomization.yaml"), []byte("resources: [approver, bootstrap, ca-reader, hosts, trust]\n"))
	c := controlplane.Start(t, controlplane.Options{})
	c.Kubectl("apply", "--warnings-as-errors", "--kustomize", dir)

	out, err := helm("upgrade", "--install", "certrotor", "../deploy", "--kubeconfig", c.AdminKubeconfig, "--namespace", "certrotor-system",
		"--take-ownership", "--force-conflicts", "--set", requiredValues, "--set", "hostKeys.enabled=true,bootstrap.enabled=true,caReader.enabled=true")
	args := c.Kubectl("--namespace", "certrotor-system", "get", "deployment", "certrotor-approver", "--output", "jsonpath={..args}")
	if err != nil || !strings.Contains(args, "--hosts") {
		t.Errorf("helm ended with %v, and the approver has %s\n%s", err, args, out)
	}
}
