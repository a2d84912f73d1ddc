//go:build e2e

package e2e

import (
	"bytes"
	"crypto/rand"
	"crypto/sha256"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/certrotor/certrotor/internal/cluster/hosts"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/test/controlplane"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

// The parts share a control plane. Each runs the approver with its service account's own rights.
func TestHosts(t *testing.T) {
	rig := newHostsRig(t)
	for _, part := range []struct {
		name string
		test func(*hostsRig)
	}{
		{"rights", (*hostsRig).testRights},
		{"first boot", (*hostsRig).testFirstBoot},
		{"return", (*hostsRig).testReturn},
		{"another host's name", (*hostsRig).testImpostors},
		{"revoke", (*hostsRig).testRevoke},
		{"revoke takes the Node and its pods", (*hostsRig).testEviction},
		{"revocations side by side", (*hostsRig).testManyRevocations},
		{"new hardware", (*hostsRig).testNewHardware},
		{"retire", (*hostsRig).testRetire},
		{"a clone", (*hostsRig).testClone},
		{"the shared credential", (*hostsRig).testSharedCredential},
		{"an existing node", (*hostsRig).testExistingNode},
		{"a fleet moves over", (*hostsRig).testMovingOver},
		{"SSH host keys from Git", (*hostsRig).testGitOps},
		{"a missing policy", (*hostsRig).testMissingPolicy},
		{"a lost Secret", (*hostsRig).testLostSecret},
		{"deleting the base", (*hostsRig).testDeletingTheBase},
	} {
		t.Run(part.name, func(t *testing.T) {
			r := *rig
			r.t = t
			part.test(&r)
		})
	}
}

func (r *hostsRig) testRights() {
	const shared = "--as=system:serviceaccount:certrotor-hosts:host"
	for _, question := range []string{
		shared + " list nodes", shared + " update csr --subresource=approval", shared + " create csr --subresource=nodeclient",
		shared + " create configmaps", shared + " list secrets",
		"--as=system:node:a --as-group=system:nodes create configmaps", "--as=system:node:a --as-group=system:nodes patch secrets/revoked",
		"--as=" + approverUser + " patch secrets/revoked", "--as=" + approverUser + " list secrets", "--as=" + approverUser + " delete configmaps",
		"--as=" + approverUser + " patch validatingadmissionpolicies/certrotor-revocations", "--as=" + approverUser + " create rolebindings",
	} {
		args := append([]string{"--kubeconfig", r.AdminKubeconfig, "--cache-dir", r.Dir + "/kubectl", "-n", "certrotor-hosts", "auth", "can-i"}, strings.Fields(question)...)
		if out, _ := exec.Command(filepath.Join(r.Bin, "kubectl"), args...).Output(); !bytes.HasPrefix(out, []byte("no")) {
			r.t.Errorf("%s: %q", question, out)
		}
	}
	r.wantOutput("server: https://api.test:6443\n", "kubeconfig", "--server", "https://api.test:6443")
}

func (r *hostsRig) testFirstBoot() {
	replica, h := r.launchReady("--hosts"), r.newHost()
	h.start()
	controlplane.Await(r.t, "the host to be listed", func() bool { return r.listed(h.name, hosts.Waiting).Admit != "" })
	admit := r.listed(h.name, hosts.Waiting).Admit
	r.wantLeftPending(replica, h.requests(clientSigner)[0].Name, admit)
	r.wantOutput(admit, "list")
	if own := strings.Fields(string(testpki.Must(exec.Command("ssh-keygen", "-lf", h.publicKey).Output())))[1]; !strings.HasSuffix(admit, " "+own) {
		r.t.Errorf("%q lacks the fingerprint %s", admit, own)
	}

	h.start()
	r.wantRefusal("no request for other waits", "add", "other", strings.Fields(admit)[4])
	r.wantOutput("would be pinned", "add", h.name, h.publicKey, "--dry-run")
	r.wantOutput("is pinned", strings.Fields(admit)[2:]...)
	h.awaitServing(h.name)
	h.wantKubectl()
	r.wantOutput("was already pinned", "add", h.name, h.publicKey)
	if requests := len(h.requests(clientSigner)); requests != 1 || strings.Contains(replica.Log(), "WARN") {
		r.t.Errorf("%d client requests across a restart, and the approver's log is:\n%s", requests, replica.Log())
	}
	if calls := r.Calls("system:serviceaccount:certrotor-hosts:host"); len(calls) == 0 || slices.Contains(calls, "get namespaces") {
		r.t.Errorf("the shared credential made the calls %q", calls)
	}
}

func (r *hostsRig) testReturn() {
	r.launchReady("--hosts")
	h := r.newServingHost()
	const year = 365 * 24 * time.Hour
	expired := r.CA.Leaf(testpki.Valid(-2*year, -year), func(c *x509.Certificate) {
		c.Subject = pkix.Name{CommonName: h.user(), Organization: []string{"system:nodes"}}
	})
	for _, left := range [][]byte{slices.Concat(expired.Cert, expired.Key), nil} {
		h.Kill()
		check(r.t, os.RemoveAll(h.dir))
		check(r.t, os.Mkdir(h.dir, 0o700))
		testfiles.Write(h.path("bootstrap"), r.shared)
		if left != nil {
			testfiles.Write(h.path("kubelet-client-current.pem"), left)
		}
		h.start().awaitServing(h.name)
		h.wantKubectl()
	}
}

func (r *hostsRig) testImpostors() {
	replica := r.launchReady("--hosts", "--first-use")
	victim := r.newServingHost()
	original := victim.requests(clientSigner)[0]

	wrongKey := r.twin(victim)
	wrongKey.start()
	controlplane.Await(r.t, "the wrong key to wait", func() bool { return strings.Contains(replica.Log(), "HostKeyMismatch") })
	r.twin(victim).boot()
	r.awaitCondition(victim, "Denied ProofMissing")

	_, proof := pem.Decode(original.Spec.Request)
	template := &x509.CertificateRequest{Subject: pkix.Name{CommonName: victim.user(), Organization: []string{"system:nodes"}}}
	own := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE REQUEST", Bytes: testpki.Must(x509.CreateCertificateRequest(rand.Reader, template, testpki.NewKey()))})
	file := func(kubeconfig, name string, text []byte) string {
		request := &certv1.CertificateSigningRequest{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: original.Spec}
		request.Spec.Request = text
		return testpki.Must(clientFor(kubeconfig).CertificatesV1().CertificateSigningRequests().Create(r.t.Context(), request, metav1.CreateOptions{})).Name
	}
	r.Kubectl("delete", "csr", original.Name)
	r.wantVerdict(file(wrongKey.path("bootstrap"), original.Name, slices.Concat(own, proof)), "Denied BadProof")
	r.wantVerdict(file(wrongKey.path("bootstrap"), "whole-copy", original.Spec.Request), "Denied BadProof")

	// With no approver to come first, only the policy stands between these and kube-controller-manager.
	replica.Kill()
	unproven := []string{file(r.BootstrapKubeconfig(), "token", own), file(victim.path("kubeconfig"), "self-renewal", own)}
	time.Sleep(2 * time.Second)
	r.launchReady("--hosts")
	for _, name := range unproven {
		r.wantVerdict(name, "Denied ProofMissing")
	}
	for _, request := range victim.requests(clientSigner) {
		if len(request.Status.Certificate) > 0 {
			r.t.Errorf("%s got a certificate", request.Name)
		}
	}
}

func (r *hostsRig) testMovingOver() {
	h := r.newHost()
	replica := r.launchReady("--hosts", "--first-use", "--plain-kubelets", h.name)
	testfiles.Write(h.path("bootstrap"), testfiles.Read(r.BootstrapKubeconfig()))
	h.boot()
	r.wantLeftPending(replica, h.awaitRequest(), "NodeExists")
	r.Kubectl("delete", "node", h.name)
	r.awaitCondition(h, "Approved PlainKubelet")
	r.SetAddresses(h.name, h.name)
	h.awaitServing(h.name)
	h.start().awaitServing(h.name)
	check(r.t, exec.Command(binary, "renew", h.path("kubelet-client-current.pem")).Run())
	r.awaitCondition(h, "Approved HostKeyPinned")
	r.wantOutput("was already pinned", "add", h.name, h.publicKey)

	fresh := r.newHost()
	r.Kubectl("delete", "node", fresh.name)
	fresh.start().wantKubectl()
}

func (r *hostsRig) testGitOps() {
	r.launchReady("--hosts")
	h, dir := r.newHost(), r.t.TempDir()
	h.key = dir + "/ssh_host_ed25519_key"
	check(r.t, exec.Command("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", h.key).Run())
	testfiles.Write(dir+"/known_hosts", slices.Concat([]byte(h.name+",127.5.0.2 "), testfiles.Read(h.key+".pub")))
	testfiles.Write(dir+"/pins.yaml", []byte(r.hosts("add", dir+"/known_hosts", "--dry-run", "-o", "yaml")))
	r.Kubectl("apply", "--warnings-as-errors", "--filename", dir+"/pins.yaml")
	h.start().awaitServing(h.name)
}

func (r *hostsRig) testExistingNode() {
	h := r.newHost()
	lenient := r.launchReady("--hosts", "--plain-kubelets", h.name)
	testfiles.Write(h.path("bootstrap"), testfiles.Read(r.BootstrapKubeconfig()))
	h.boot().awaitServing(h.name)
	lenient.Kill()

	byDefault := r.launchReady("--hosts")
	check(r.t, h.renew())
	r.awaitCondition(h, "Approved SelfRenewal")
	byDefault.Kill()

	strict := r.launchReady("--hosts", "--require-host-keys")
	if h.renew("--timeout", "2s") == nil || strict.metric(`certrotor_approver_waiting_requests{reason="ProofMissing"}`) < 1 {
		r.t.Errorf("it renewed without a key, or does not count as waiting:\n%s", strict.Log())
	}
}

func (r *hostsRig) testClone() {
	replica := r.launchReady("--hosts")
	h := r.newServingHost()
	wiped := r.twin(h)
	for range 3 {
		check(r.t, h.renew())
	}
	wiped.boot("--host-key", h.key).awaitServing(h.name)
	check(r.t, wiped.renew())
	if strings.Contains(replica.Log(), "superseded") || !r.listed(h.name, hosts.Pinned).CloneSeen.IsZero() {
		r.t.Fatalf("renewals and a return count as a clone:\n%s", replica.Log())
	}

	// The pin alone must tell, as it does after an hour.
	latest := testpki.Must(pemfile.Load(wiped.path("kubelet-client-current.pem"))).Certificates[0]
	controlplane.Await(r.t, "the certificate on the pin", func() bool {
		return strings.Contains(r.Kubectl("-n", "certrotor-hosts", "get", "configmap", h.name, "-o", "json"), fmt.Sprintf("%x", sha256.Sum256(latest.Raw)))
	})
	replica.Kill()
	r.Kubectl("delete", "csr", "--all")
	replica = r.launchReady("--hosts")
	check(r.t, h.renew())
	controlplane.Await(r.t, "the clone in the metrics", func() bool { return replica.metric("certrotor_approver_cloned_hosts") == 1 })
	r.wantOutput(h.name+" has a clone", "list")
	if !strings.Contains(replica.Log(), "two machines may share") {
		r.t.Errorf("no warning in:\n%s", replica.Log())
	}
	r.hosts("revoke", h.name)
	controlplane.Await(r.t, "the clone to be gone", func() bool { return replica.metric("certrotor_approver_cloned_hosts") == 0 })
	r.hosts("add", h.name, wiped.publicKey, "--replace")
	if host := r.listed(h.name, hosts.Pinned); host.Name == "" || !host.CloneSeen.IsZero() {
		r.t.Errorf("the successor is %+v", host)
	}
}

func (r *hostsRig) testSharedCredential() {
	h := r.newHost()
	sound := r.request(r.ask(h.name, h.name))
	sound.ObjectMeta, sound.Spec.SignerName = metav1.ObjectMeta{Name: "probe"}, clientSigner
	padding := strings.Repeat("x", 20<<10)
	for i, test := range []struct {
		want string
		edit func(*certv1.CertificateSigningRequest)
	}{
		{"", func(*certv1.CertificateSigningRequest) {}},
		// A CSR and a proof by the largest keys take 6 KiB.
		{"", func(c *certv1.CertificateSigningRequest) { c.Spec.Request = append(c.Spec.Request, padding[:7<<10]...) }},
		{"only for a node's client", func(c *certv1.CertificateSigningRequest) { c.Spec.SignerName = certv1.KubeAPIServerClientSignerName }},
		{"16 KiB", func(c *certv1.CertificateSigningRequest) { c.Spec.Request = append(c.Spec.Request, padding...) }},
		{"16 KiB", func(c *certv1.CertificateSigningRequest) { c.Annotations = map[string]string{"a": padding} }},
		{"16 KiB", func(c *certv1.CertificateSigningRequest) { c.Name = padding }},
		{"no finalizer", func(c *certv1.CertificateSigningRequest) { c.Finalizers = []string{"example.com/a"} }},
	} {
		request := sound.DeepCopy()
		test.edit(request)
		_, err := clientFor(h.path("bootstrap")).CertificatesV1().CertificateSigningRequests().Create(r.t.Context(), request, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
		if (err == nil) != (test.want == "") || err != nil && !strings.Contains(err.Error(), test.want) {
			r.t.Errorf("CSR %d: got the error %.300v, want %q", i, err, test.want)
		}
	}
}

func (r *hostsRig) testMissingPolicy() {
	r.Kubectl("delete", "validatingadmissionpolicy", "certrotor-no-auto-approval")
	r.Kubectl("patch", "validatingadmissionpolicybinding", "certrotor-revocations", "--type=merge", "-p", `{"spec":{"validationActions":["Audit"]}}`)
	replica := r.launchReady("--hosts")
	controlplane.Await(r.t, "both warnings", func() bool {
		return strings.Contains(replica.Log(), "host keys can be bypassed") && strings.Contains(replica.Log(), "revocation can be bypassed")
	})
	r.wantOutput("in force", "enforce")
	controlplane.Await(r.t, "the all-clear", func() bool { return strings.Contains(replica.Log(), "the admission policy is in force") })
}
