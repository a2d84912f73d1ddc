//go:build e2e

package e2e

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/certrotor/certrotor/internal/kube/csrobject"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/test/controlplane"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
)

// examples are the programs of that folder, and a control plane for them.
type examples struct {
	fleet
	bin string
}

func TestExamples(t *testing.T) {
	e := examples{newFleet(t, controlplane.Options{}), t.TempDir()}
	if out, err := exec.Command("go", "build", "-ldflags=-s -w", "-o", e.bin, "../examples/...").CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	e.approveServing(t)
	for name, test := range map[string]func(*testing.T){"nodeidentity": e.nodeIdentity, "ipsec": e.ipsec, "hubclient": e.hubClient, "serving": e.serving} {
		t.Run(name, func(t *testing.T) { t.Parallel(); test(t) })
	}
}

func (e examples) start(t *testing.T, args ...string) *controlplane.Process {
	return controlplane.StartProcess(t, exec.Command(filepath.Join(e.bin, filepath.Base(t.Name())), args...))
}

func awaitLines(t *testing.T, p *controlplane.Process, text string, count int) {
	t.Helper()
	controlplane.Await(t, fmt.Sprint(count, " times ", text), func() bool { return strings.Count(p.Log(), text) >= count })
}

// account returns the kubeconfig of a new ServiceAccount that may file requests.
func (e examples) account(name string) string {
	e.Kubectl("create", "serviceaccount", name)
	e.Kubectl("create", "clusterrolebinding", name, "--clusterrole", "system:node-bootstrapper", "--serviceaccount", "default:"+name)
	return e.ServiceAccountKubeconfig("default", name)
}

func (e examples) requestsTo(t *testing.T, signer string) []certv1.CertificateSigningRequest {
	options := metav1.ListOptions{FieldSelector: "spec.signerName=" + signer}
	return testpki.Must(e.Admin.CertificatesV1().CertificateSigningRequests().List(t.Context(), options)).Items
}

// sign is a custom signer with the cluster's CA. It takes only requests with exactly these usages.
func (e examples) sign(t *testing.T, signer string, lifetime time.Duration, usages ...certv1.KeyUsage) {
	requests := e.Admin.CertificatesV1().CertificateSigningRequests()
	stream := listwatch.Stream[*certv1.CertificateSigningRequest, *certv1.CertificateSigningRequestList]{API: requests, FieldSelector: "spec.signerName=" + signer}
	testrun.Start(t, func(ctx context.Context) error {
		for event, err := range stream.Events(ctx) {
			object := event.Object
			if err != nil || event.Kind != listwatch.Put || len(object.Status.Conditions) > 0 {
				continue
			}
			if !slices.Equal(object.Spec.Usages, usages) {
				return fmt.Errorf("a request for the usages %v", object.Spec.Usages)
			}
			object.Status.Conditions = []certv1.CertificateSigningRequestCondition{{Type: certv1.CertificateApproved, Status: corev1.ConditionTrue}}
			if object, err = requests.UpdateApproval(ctx, object.Name, object, metav1.UpdateOptions{}); err != nil {
				continue
			}
			asked := testpki.Must(csrobject.Parse(object.Spec.Request))
			leaf := &x509.Certificate{Subject: asked.Subject, DNSNames: asked.DNSNames, NotBefore: time.Now(), NotAfter: time.Now().Add(lifetime)}
			leaf.KeyUsage, leaf.ExtKeyUsage, _ = csrobject.Usages(usages)
			der := testpki.Must(x509.CreateCertificate(rand.Reader, leaf, e.CA.TLS.Leaf, asked.PublicKey, e.CA.TLS.PrivateKey))
			object.Status.Certificate = pemfile.EncodeCertificates(der)
			_, _ = requests.UpdateStatus(ctx, object, metav1.UpdateOptions{})
		}
		return nil
	})
}

// The program ends at the first failed call, so its lines show that it outlives its first certificate.
func (e examples) nodeIdentity(t *testing.T) {
	kubelet := e.newMachine(t).boot()
	kubelet.wantKubectl()
	e.Kubectl("create", "clusterrolebinding", "network-agents", "--clusterrole", "system:node-bootstrapper", "--group", "network-agents")
	e.sign(t, "example.com/network", 15*time.Second, certv1.UsageClientAuth, certv1.UsageDigitalSignature)
	p := e.start(t, "-node", kubelet.name, "-kubeconfig", kubelet.path("kubeconfig"), "-dir", t.TempDir())
	awaitLines(t, p, "as network-agent:"+kubelet.name, 18)
	filed := map[string]int{}
	for _, request := range e.requestsTo(t, "example.com/network") {
		filed[request.Spec.Username]++
	}
	if len(filed) != 2 || filed[kubelet.user()] != 1 || filed["network-agent:"+kubelet.name] == 0 {
		t.Errorf("the requests were filed by %v", filed)
	}
}

func (e examples) ipsec(t *testing.T) {
	dir := t.TempDir()
	args := []string{"-node", "worker-1", "-kubeconfig", e.account("ipsec"), "-dir", dir}
	first := e.start(t, args...)
	awaitLines(t, first, "waiting for approval", 1)
	first.Kill()
	p := e.start(t, args...)
	awaitLines(t, p, "waiting for approval", 1)
	e.sign(t, "example.com/ipsec", time.Hour, certv1.UsageIPsecTunnel)
	awaitLines(t, p, "tell the IPsec daemon", 1)
	path, requests := filepath.Join(dir, "ipsec-current.pem"), e.requestsTo(t, "example.com/ipsec")
	purposes := testpki.Must(tls.LoadX509KeyPair(path, path)).Leaf.ExtKeyUsage
	if len(requests) != 1 || !strings.HasPrefix(requests[0].Name, "worker-1-ipsec-") || !slices.Equal(purposes, []x509.ExtKeyUsage{x509.ExtKeyUsageIPSECTunnel}) {
		t.Errorf("%d requests, the first named %s, gave the purposes %v", len(requests), requests[0].Name, purposes)
	}
}

func (e examples) hubClient(t *testing.T) {
	kubeconfig := e.account("hub-client")
	e.Kubectl("create", "role", "hub-client", "--resource", "secrets", "--resource-name", "hub-client", "--verb", "get,list,watch,update")
	e.Kubectl("create", "role", "new-secrets", "--resource", "secrets", "--verb", "create")
	for _, role := range []string{"hub-client", "new-secrets"} {
		e.Kubectl("create", "rolebinding", role, "--role", role, "--serviceaccount", "default:hub-client")
	}
	args := []string{"-cluster", "east", "-hub-kubeconfig", kubeconfig, "-kubeconfig", kubeconfig}
	replicas := []*controlplane.Process{e.start(t, args...), e.start(t, args...)}
	for _, replica := range replicas {
		awaitLines(t, replica, "waiting for approval", 1)
	}
	e.Kubectl("certificate", "approve", e.Kubectl("get", "csr", "--selector", "example.com/cluster-name=east", "--output", "jsonpath={.items[0].metadata.name}"))
	secrets := e.Admin.CoreV1().Secrets("default")
	awaitSecret := func() (pair tls.Certificate) {
		controlplane.Await(t, "a pair in the Secret", func() bool {
			found, _ := secrets.Get(t.Context(), "hub-client", metav1.GetOptions{})
			var err error
			pair, err = tls.X509KeyPair(found.Data["tls.crt"], found.Data["tls.key"])
			return err == nil && found.Type == corev1.SecretTypeTLS
		})
		return pair
	}
	leaf := awaitSecret().Leaf
	for _, replica := range replicas {
		awaitLines(t, replica, fmt.Sprint("certificate ", leaf.SerialNumber, " as cluster:east"), 1)
	}
	check(t, secrets.Delete(t.Context(), "hub-client", metav1.DeleteOptions{}))
	if healed, requests := awaitSecret().Leaf, e.requestsTo(t, certv1.KubeAPIServerClientSignerName); !healed.Equal(leaf) || len(requests) != 1 {
		t.Errorf("after %d requests, the Secret has certificate %v, want %v", len(requests), healed.SerialNumber, leaf.SerialNumber)
	}
}

func (e examples) serving(t *testing.T) {
	addr := controlplane.FreeAddr()
	e.start(t, "-kubeconfig", e.AdminKubeconfig, "-dir", t.TempDir(), "-addr", addr)
	e.Kubectl("create", "service", "clusterip", "tunnel", "--tcp", "443")
	controlplane.Await(t, "the Service's name", func() bool { return served(addr, "tunnel.default.svc", e.CA.Pool()) != nil })
	e.Kubectl("patch", "service", "tunnel", "--patch", `{"spec":{"externalIPs":["192.0.2.7"]}}`)
	controlplane.Await(t, "the new address", func() bool { return served(addr, "192.0.2.7", e.CA.Pool()) != nil })
	if got := len(e.requestsTo(t, certv1.KubeletServingSignerName)); got != 2 {
		t.Errorf("%d requests, want 2", got)
	}
}
