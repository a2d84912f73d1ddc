//go:build e2e

package e2e

import (
	"context"
	"log/slog"
	"os"
	"slices"
	"testing"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/certrotor/certrotor/internal/agent/inspect"
	"github.com/certrotor/certrotor/internal/kube/csrobject"
	"github.com/certrotor/certrotor/internal/test/controlplane"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/node"
)

const (
	servingSigner = certv1.KubeletServingSignerName
	clientSigner  = certv1.KubeAPIServerClientKubeletSignerName
)

func TestShortLifetimes(t *testing.T) {
	f := newFleet(t, controlplane.Options{SigningDuration: 30 * time.Second})
	t.Run("the agent's whole story", func(t *testing.T) { testAgentStory(t, f) })
	f.approveServing(t)
	t.Run("a library user's clientset", func(t *testing.T) { t.Parallel(); testClientsetOutlivesItsCertificate(t, f) })
	t.Run("expired while off, with a dead token", func(t *testing.T) { t.Parallel(); testExpiredWithADeadToken(t, f) })
}

func testAgentStory(t *testing.T, f fleet) {
	m := f.newMachine(t).boot()
	m.awaitLog("has no address to ask for")
	m.wantKubectl()
	if _, err := os.Lstat(m.path("kubelet-server-current.pem")); err == nil || len(m.requests(servingSigner)) > 0 {
		t.Fatal("a Node without addresses has a serving request or file")
	}

	m.SetAddresses(m.name, "localhost")
	m.awaitLog(`msg="waiting for approval" certificate=serving`)
	requests := m.requests(servingSigner)
	if asked := testpki.Must(csrobject.Parse(requests[0].Spec.Request)); len(requests) != 1 || !slices.Equal(asked.DNSNames, []string{"localhost"}) || len(asked.IPAddresses) > 0 {
		t.Fatalf("%d requests, the first for %v %v", len(requests), asked.DNSNames, asked.IPAddresses)
	}
	m.Kubectl("certificate", "approve", requests[0].Name)
	if m.awaitServing("localhost"); m.serves("127.0.0.1") != nil {
		t.Fatal("the certificate is good for an IP that the Node does not have")
	}

	f.approveServing(t)
	m.SetAddresses(m.name, "localhost", "127.0.0.1")
	m.awaitServing("127.0.0.1")
	check(t, os.Remove(m.path("bootstrap")))
	before := map[string]*inspect.Certificate{"client": m.status("client", "--offline").Certificate, "server": m.status("server", "--offline").Certificate}
	controlplane.Await(t, "both rotations", func() bool {
		if m.serves("localhost") == nil || m.serves("127.0.0.1") == nil {
			t.Fatal("a handshake failed")
		}
		for kind, old := range before {
			if now := m.status(kind, "--offline").Certificate; now.Serial != old.Serial {
				if time.Now().Before(old.RotateAt) || time.Now().After(old.NotAfter) {
					t.Errorf("the %s certificate rotated at %v, and was due at %v", kind, time.Now(), old.RotateAt)
				}
				delete(before, kind)
			}
		}
		return len(before) == 0
	})
	if !slices.ContainsFunc(m.requests(clientSigner), func(r certv1.CertificateSigningRequest) bool { return r.Spec.Username == m.user() }) {
		t.Error("the client certificate did not rotate under its own identity")
	}
	m.wantKubectl()
	if code := m.Terminate(); code != 0 {
		t.Errorf("exit code %d after SIGTERM", code)
	}
}

// The API server checks the certificate for each request, so a connection that did not move would get 401.
func testClientsetOutlivesItsCertificate(t *testing.T, f fleet) {
	m := f.newMachine(t, "localhost")
	n := testpki.Must(node.New(node.Config{
		Name: m.name, Dir: m.dir, Kubeconfig: m.path("kubeconfig"), BootstrapKubeconfig: m.path("bootstrap"), Logger: slog.New(slog.DiscardHandler),
	}))
	testrun.Start(t, n.Run)
	ctx, cancel := context.WithTimeout(t.Context(), 2*controlplane.Patience)
	defer cancel()
	check(t, n.Wait(ctx))
	nodes := kubernetes.NewForConfigOrDie(n.RESTConfig()).CoreV1().Nodes()
	for first := n.Client().Current().Leaf; time.Since(first.NotAfter) < 3*time.Second; {
		_, err := nodes.Get(ctx, m.name, metav1.GetOptions{})
		check(t, err)
	}
	if s := n.Client().Status(); s.Rotations[manager.Due] == 0 || len(s.Failures) > 0 {
		t.Errorf("rotations %v, failures %v", s.Rotations, s.Failures)
	}
}

func testExpiredWithADeadToken(t *testing.T, f fleet) {
	m := f.newMachine(t, "localhost").boot()
	m.awaitServing("localhost")
	m.Kill()
	time.Sleep(time.Until(m.status("server", "--offline").Certificate.NotAfter) + time.Second)
	check(t, os.Rename(f.Kubeconfig("dead", "abcdef.0123456789abcdef"), m.path("bootstrap")))
	m.boot().awaitLog("no usable credentials")
	check(t, os.Rename(f.BootstrapKubeconfig(), m.path("bootstrap")))
	m.awaitServing("localhost")
	m.wantKubectl()
}
