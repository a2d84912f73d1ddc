//go:build e2e

package e2e

import (
	"context"
	"crypto/rand"
	"crypto/x509"
	"encoding/json"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	certv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/certrotor/certrotor/internal/agent/inspect"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/test/controlplane"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
)

// A fleet is a control plane with deploy/bootstrap applied, and a bootstrap token.
type fleet struct {
	*controlplane.Cluster
	bootstrap []byte
}

func newFleet(t testing.TB, options controlplane.Options) fleet {
	cluster := controlplane.Start(t, options)
	cluster.Kubectl("apply", "--kustomize", "../deploy/bootstrap")
	return fleet{cluster, testfiles.Read(cluster.BootstrapKubeconfig())}
}

func (f fleet) approveServing(t testing.TB) (stop func()) {
	return f.approve(t, certv1.KubeletServingSignerName)
}

// approve approves every request to signer, without a look at it, until stop is called.
func (f fleet) approve(t testing.TB, signer string) (stop func()) {
	requests := f.Admin.CertificatesV1().CertificateSigningRequests()
	stream := listwatch.Stream[*certv1.CertificateSigningRequest, *certv1.CertificateSigningRequestList]{
		API: requests, FieldSelector: "spec.signerName=" + signer,
	}
	return testrun.Start(t, func(ctx context.Context) error {
		var approving sync.WaitGroup
		defer approving.Wait()
		for event, err := range stream.Events(ctx) {
			if request := event.Object; err == nil && event.Kind == listwatch.Put && len(request.Status.Conditions) == 0 {
				request.Status.Conditions = []certv1.CertificateSigningRequestCondition{{Type: certv1.CertificateApproved, Status: corev1.ConditionTrue}}
				approving.Go(func() { _, _ = requests.UpdateApproval(ctx, request.Name, request, metav1.UpdateOptions{}) })
			}
		}
		return nil
	})
}

// A machine is a Node, and the folder and the process of its agent.
type machine struct {
	fleet
	*controlplane.Process
	t                        testing.TB
	program, name, dir, addr string
}

func (f fleet) newMachine(t testing.TB, addresses ...string) *machine {
	m := &machine{fleet: f, t: t, program: binary, name: "node-" + strings.ToLower(rand.Text()[:6]), dir: t.TempDir(), addr: controlplane.FreeAddr()}
	m.SetAddresses(m.name, addresses...)
	testfiles.Write(m.path("bootstrap"), f.bootstrap)
	return m
}

func (m *machine) path(name string) string { return filepath.Join(m.dir, name) }

func (m *machine) user() string { return "system:node:" + m.name }

func (m *machine) command(flags ...string) *exec.Cmd {
	return exec.Command(m.program, append([]string{
		"agent", "--node-name", m.name, "--cert-dir", m.dir, "--serve", m.addr,
		"--kubeconfig", m.path("kubeconfig"), "--bootstrap-kubeconfig", m.path("bootstrap"),
	}, flags...)...)
}

// boot starts the agent, after killing the one that runs.
func (m *machine) boot(flags ...string) *machine {
	if m.Process != nil {
		m.Kill()
	}
	m.Process = controlplane.StartProcess(m.t, m.command(flags...))
	return m
}

func (m *machine) serves(host string) *x509.Certificate { return served(m.addr, host, m.CA.Pool()) }

func (m *machine) awaitServing(host string) (leaf *x509.Certificate) {
	m.t.Helper()
	controlplane.Await(m.t, "a certificate for "+host, func() bool { leaf = m.serves(host); return leaf != nil })
	return leaf
}

func (m *machine) awaitLog(text string) {
	m.t.Helper()
	controlplane.Await(m.t, text+" in the log", func() bool { return strings.Contains(m.Log(), text) })
}

// requests returns the machine's requests to one signer.
func (m *machine) requests(signer string) []certv1.CertificateSigningRequest {
	list := testpki.Must(m.Admin.CertificatesV1().CertificateSigningRequests().List(m.t.Context(), metav1.ListOptions{FieldSelector: "spec.signerName=" + signer}))
	return slices.DeleteFunc(list.Items, func(r certv1.CertificateSigningRequest) bool { return !strings.Contains(r.Name, m.name) })
}

// status returns what "certrotor status" says of the client or the server certificate.
func (m *machine) status(kind string, flags ...string) inspect.Finding {
	out, _ := exec.Command(binary, append([]string{"status", m.path("kubelet-" + kind + "-current.pem"), "-o", "json"}, flags...)...).Output()
	var report struct{ Certificates []inspect.Finding }
	check(m.t, json.Unmarshal(out, &report))
	return report.Certificates[0]
}

// wantKubectl fails unless kubectl is the node with the agent's kubeconfig.
func (m *machine) wantKubectl() {
	m.t.Helper()
	controlplane.Await(m.t, "kubectl to be "+m.user(), func() bool {
		out, _ := exec.Command(filepath.Join(m.Bin, "kubectl"), "--kubeconfig", m.path("kubeconfig"), "--cache-dir", m.t.TempDir(), "auth", "whoami").Output()
		return strings.Contains(string(out), m.user())
	})
}
