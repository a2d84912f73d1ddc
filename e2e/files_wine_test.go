//go:build e2e

package e2e

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/certrotor/certrotor/internal/test/controlplane"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

// onDriveZ spells a path as a program under Wine sees it.
func onDriveZ(path string) string { return "Z:" + strings.ReplaceAll(path, "/", `\`) }

func TestWindowsBuildBootstrapsRenewsAndFollowsACAUnderWine(t *testing.T) {
	dir := t.TempDir()
	program, certDir, caFile := filepath.Join(dir, "certrotor.exe"), filepath.Join(dir, "pki"), onDriveZ(filepath.Join(dir, "kubelet-ca.crt"))
	build := exec.Command("go", "build", "-trimpath", "-o", program, "../cmd/certrotor")
	build.Env = append(os.Environ(), "GOOS=windows", "GOARCH=amd64")
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("build for Windows: %v\n%s", err, out)
	}
	wine := func(args ...string) *exec.Cmd {
		return exec.Command("../.ci/wine-exec", slices.Concat([]string{program}, args)...)
	}
	if out, err := wine("version").CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}

	c, addr := trustCluster{Cluster: controlplane.Start(t, controlplane.Options{}), t: t}, controlplane.FreeAddr()
	c.Kubectl("apply", "--kustomize", "../deploy/bootstrap")
	c.Kubectl("apply", "--kustomize", "../deploy/ca-reader")
	c.SetAddresses("win-1", "127.0.0.1")
	controlplane.StartProcess(t, wine("agent", "--node-name", "win-1", "--cert-dir", onDriveZ(certDir),
		"--bootstrap-kubeconfig", onDriveZ(c.BootstrapKubeconfig()), "--serve", addr, "--client-ca-file", caFile))
	awaitServingPair := func(old []byte) (current []byte) {
		controlplane.Await(t, "a new serving certificate", func() bool {
			if names := strings.Fields(c.Kubectl("get", "csr", "--field-selector", "spec.signerName=kubernetes.io/kubelet-serving", "--output", "name")); len(names) > 0 {
				c.Kubectl(append([]string{"certificate", "approve"}, names...)...)
			}
			current = testfiles.Read(filepath.Join(certDir, "kubelet-server-current.pem"))
			return current != nil && !slices.Equal(current, old)
		})
		return current
	}
	first := awaitServingPair(nil)
	controlplane.StartProcess(t, wine("renew", "--cert-dir", onDriveZ(certDir)))
	awaitServingPair(first)

	controlplane.StartProcess(t, wine("trust", "--kubeconfig", onDriveZ(filepath.Join(certDir, "kubeconfig")),
		"--from", "configmap:kube-system/ca-bundle/ca.crt", "--to", "file:"+caFile))
	a, b := testpki.NewCA("a"), testpki.NewCA("b")
	fromA, fromB := callerFrom(a, addr, c.CA.Pool()), callerFrom(b, addr, c.CA.Pool())
	c.putCAs("ConfigMap", "kube-system", a.Cert)
	controlplane.Await(t, "A alone", func() bool { return fromA() && !fromB() })
	c.putCAs("ConfigMap", "kube-system", b.Cert)
	controlplane.Await(t, "B alone", func() bool { return fromB() && !fromA() })
}
