//go:build e2e

package e2e

import (
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/certrotor/certrotor/internal/test/controlplane"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

func TestStatusNamesTheCause(t *testing.T) {
	cluster := controlplane.Start(t, controlplane.Options{})
	m := fleet{Cluster: cluster}.newMachine(t, "localhost")
	check(t, os.Rename(cluster.BootstrapKubeconfig(), m.path("bootstrap")))
	awaitCause := func(kind, kubeconfig, cause string) {
		t.Helper()
		controlplane.Await(t, cause, func() bool {
			diagnoses := m.status(kind, "--kubeconfig", kubeconfig).Diagnoses
			return len(diagnoses) == 1 && diagnoses[0].Cause == cause
		})
	}
	m.boot()
	awaitCause("client", m.path("bootstrap"), "missing_rbac")
	awaitCause("client", m.AdminKubeconfig, "missing_rbac")
	m.Kubectl("apply", "--kustomize", "../deploy/bootstrap")
	m.wantKubectl()
	awaitCause("server", m.path("kubeconfig"), "awaiting_approval")
	m.Kubectl("certificate", "deny", m.status("server", "--offline").Pending.Request)
	awaitCause("server", m.path("kubeconfig"), "denied")
}

func TestEveryKeyTypeWithTheBuiltInSigners(t *testing.T) {
	f := newFleet(t, controlplane.Options{})
	f.approveServing(t)
	for keyType, want := range map[string]string{"p384": "ECDSA P-384", "rsa2048": "RSA 2048", "rsa4096": "RSA 4096", "ed25519": "Ed25519"} {
		m := f.newMachine(t, "fd00::1")
		if out, err := m.command("--once", "--timeout", "1m", "--key-type", keyType, "--lifetime", "1h").CombinedOutput(); err != nil {
			t.Fatalf("%s: %v\n%s", keyType, err, out)
		}
		m.wantKubectl()
		if got := m.status("server", "--offline").Certificate; got.Key != want || got.Names[0] != "IP:fd00::1" || time.Until(got.NotAfter) > time.Hour {
			t.Errorf("%s gave %+v", keyType, got)
		}
	}
}

func TestRequestGivesAClientCertificate(t *testing.T) {
	m := newFleet(t, controlplane.Options{}).newMachine(t)
	request := start(t, "request", "--kubeconfig", m.path("bootstrap"), "--cert-dir", m.dir, "--once",
		"--signer", "kubernetes.io/kube-apiserver-client", "--common-name", "backup", "--out-dir", m.path("out"))
	m.Process = request
	m.awaitLog("kubectl certificate approve ")
	_, rest, _ := strings.Cut(request.Log(), "kubectl certificate approve ")
	name, _, _ := strings.Cut(rest, `"`)
	m.Kubectl("certificate", "approve", name)
	m.awaitLog("wrote the files")
	// A valid certificate wins over the administrator's token.
	if who := m.Kubectl("auth", "whoami", "--client-certificate", m.path("out/tls.crt"), "--client-key", m.path("out/tls.key")); !strings.Contains(who, "backup") {
		t.Errorf("kubectl is %s", who)
	}
}

func TestSystemdHearsOfReadiness(t *testing.T) {
	m := newFleet(t, controlplane.Options{}).newMachine(t, "localhost")
	socket := testpki.Must(net.ListenPacket("unixgram", m.path("notify")))
	defer func() { _ = socket.Close() }()
	check(t, socket.SetDeadline(time.Now().Add(controlplane.Patience)))
	awaitNotice := func(want, never string) {
		t.Helper()
		for buffer, notice := make([]byte, 4096), ""; !strings.Contains(notice, want); {
			n, _, err := socket.ReadFrom(buffer)
			if notice = string(buffer[:n]); err != nil || strings.Contains(notice, never) {
				t.Fatalf("waiting for %s: got %q, %v", want, notice, err)
			}
		}
	}
	cmd := m.command()
	cmd.Env = append(os.Environ(), "NOTIFY_SOCKET="+m.path("notify"))
	m.Process = controlplane.StartProcess(t, cmd)
	awaitNotice("STATUS=no serving certificate: request", "READY=1")
	m.approveServing(t)
	awaitNotice("READY=1", "STOPPING=1")
	m.Terminate()
	awaitNotice("STOPPING=1", "READY=1")
}
