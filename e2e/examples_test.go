//go:build e2e

package e2e

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	certv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/certrotor/certrotor/internal/test/controlplane"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

// examples are the programs of that folder, and a control plane for them.
type examples struct {
	fleet
	bin string
	// ca is that of each signer. The API server accepts its clients.
	ca testpki.Pair
}

func TestExamples(t *testing.T) {
	e := examples{newFleet(t, controlplane.Options{}), t.TempDir(), testpki.NewCA("examples")}
	testfiles.Write(e.Dir+"/examples.pem", e.ca.Cert, e.ca.Key)
	testfiles.Write(e.Dir+"/client-ca.crt", e.CA.Cert, e.ca.Cert)
	if out, err := exec.Command("go", "build", "-ldflags=-s -w", "-o", e.bin, "../examples/...").CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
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

func (e examples) sign(t *testing.T, signer string, rules ...string) {
	start(t, append([]string{"sign", "--kubeconfig", e.AdminKubeconfig, "--signer", signer, "--ca", "file:" + e.Dir + "/examples.pem"}, rules...)...)
}

// The program ends at the first failed call, so its lines show that it outlives its first certificate.
func (e examples) nodeIdentity(t *testing.T) {
	kubelet := e.newMachine(t).boot("--rotate-server-certificates=false", "--serve=")
	kubelet.wantKubectl()
	e.Kubectl("create", "clusterrolebinding", "network-agents", "--clusterrole", "system:node-bootstrapper", "--group", "network-agents")
	e.sign(t, "example.com/network", "--max-lifetime=15s", "--allow-common-name=network-agent:{node}", "--allow-common-name={user} for group:network-agents",
		"--allow-organization=network-agents for group:system:nodes", "--allow-organization=network-agents for group:network-agents")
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
	const holder = " for user:system:serviceaccount:default:ipsec"
	e.sign(t, "example.com/ipsec", "--allow-usage=ipsec tunnel", "--allow-dns=worker-1"+holder, "--allow-common-name=worker-1"+holder, `--allow-organization=example\.com`+holder)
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
	args := []string{"-signer", "example.com/hub", "-cluster", "east", "-hub-kubeconfig", kubeconfig, "-kubeconfig", kubeconfig}
	replicas := []*controlplane.Process{e.start(t, args...), e.start(t, args...)}
	for _, replica := range replicas {
		awaitLines(t, replica, "waiting for approval", 1)
	}
	e.Kubectl("get", "csr", "--selector", "example.com/cluster-name=east", "--output", "jsonpath={.items[0].metadata.name}")
	e.sign(t, "example.com/hub", "--allow-common-name=cluster:east for group:system:serviceaccounts", "--allow-organization=managed-clusters for group:system:serviceaccounts")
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
	if healed, requests := awaitSecret().Leaf, e.requestsTo(t, "example.com/hub"); !healed.Equal(leaf) || len(requests) != 1 {
		t.Errorf("after %d requests, the Secret has certificate %v, want %v", len(requests), healed.SerialNumber, leaf.SerialNumber)
	}
}

func (e examples) serving(t *testing.T) {
	addr := controlplane.FreeAddr()
	const holder = " for user:admin"
	e.sign(t, "example.com/tunnel", `--allow-dns=tunnel\.default\.svc`+holder, "--allow-cidr=192.0.2.0/24"+holder,
		"--allow-common-name=system:node:tunnel"+holder, "--allow-organization=system:nodes"+holder)
	e.start(t, "-signer", "example.com/tunnel", "-kubeconfig", e.AdminKubeconfig, "-dir", t.TempDir(), "-addr", addr)
	e.Kubectl("create", "service", "clusterip", "tunnel", "--tcp", "443")
	controlplane.Await(t, "the Service's name", func() bool { return served(addr, "tunnel.default.svc", e.ca.Pool()) != nil })
	e.Kubectl("patch", "service", "tunnel", "--patch", `{"spec":{"externalIPs":["192.0.2.7"]}}`)
	controlplane.Await(t, "the new address", func() bool { return served(addr, "192.0.2.7", e.ca.Pool()) != nil })
	if got := len(e.requestsTo(t, "example.com/tunnel")); got != 2 {
		t.Errorf("%d requests, want 2", got)
	}
}
