//go:build e2e

package e2e

import (
	"bytes"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/certrotor/certrotor/internal/hosts"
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
		{"new hardware", (*hostsRig).testNewHardware},
		{"a fleet moves over", (*hostsRig).testMovingOver},
		{"SSH host keys from Git", (*hostsRig).testGitOps},
		{"a missing policy", (*hostsRig).testMissingPolicy},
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

func (r *hostsRig) testRevoke() {
	r.launchReady("--hosts")
	h, other := r.newServingHost("--lifetime", "10m"), r.newServingHost()
	expires := testpki.Must(pemfile.Load(h.path("kubelet-client-current.pem"))).Certificates[0].NotAfter.UTC().Format(time.RFC3339)
	controlplane.Await(r.t, "the expiry on the pin", func() bool {
		return strings.Contains(r.Kubectl("-n", "certrotor-hosts", "get", "configmap", h.name, "-o", "yaml"), expires)
	})
	r.Kubectl("delete", "csr", "--all")
	waiting := r.ask(h.name, "127.5.0.1")
	check(r.t, h.write())

	r.wantRefusal("mistyped has no pin", "revoke", "mistyped")
	r.wantOutput("expires, at "+expires, "revoke", h.name)
	controlplane.Await(r.t, "a refused write", func() bool { return apierrors.IsForbidden(h.write()) })
	r.wantVerdict(waiting, "Denied HostRevoked")
	r.Kubectl("apply", "--kustomize", "../deploy/hosts")
	nodes := clientFor(h.path("kubeconfig")).CoreV1().Nodes()
	node := testpki.Must(nodes.Get(r.t.Context(), h.name, metav1.GetOptions{}))
	node.Status.Phase = corev1.NodeRunning
	if _, err := nodes.UpdateStatus(r.t.Context(), node, metav1.UpdateOptions{}); err == nil || !strings.Contains(err.Error(), "revoked") {
		r.t.Errorf("a write of its status: %v", err)
	}
	check(r.t, other.write())
	thief := r.twin(h)
	thief.boot("--host-key", h.key)
	r.awaitCondition(h, "Denied HostRevoked")

	r.wantRefusal("is revoked; give the host a new one", "add", h.name, h.publicKey, "--replace")
	r.wantRefusal("pass --replace", "add", h.name, thief.publicKey)
	r.wantRefusal("valid until "+expires, "remove", h.name)
	if r.listed(h.name, hosts.Revoked).Fingerprints == nil {
		r.t.Error("it is not listed as revoked")
	}
	r.wantOutput("works until "+expires, "remove", h.name, "--force")
	controlplane.Await(r.t, "a write", func() bool { return h.write() == nil })
	r.wantRefusal("there is no host", "remove", h.name)
}

func (r *hostsRig) testNewHardware() {
	r.launchReady("--hosts")
	old := r.newServingHost()
	for _, revoked := range []bool{false, true} {
		old.Kill()
		if revoked {
			r.hosts("revoke", old.name)
		}
		next := r.twin(old)
		next.start()
		r.wantRefusal("pass --replace", "add", next.name, next.publicKey)
		r.wantRefusal("is also that of "+old.name, "add", "clone", old.publicKey)
		r.wantOutput("the former key's certificate", "add", next.name, next.publicKey, "--replace")
		next.awaitServing(next.name)
		old = next
	}
}

func (r *hostsRig) testMovingOver() {
	h := r.newHost()
	r.launchReady("--hosts", "--first-use", "--plain-kubelets", h.name)
	testfiles.Write(h.path("bootstrap"), testfiles.Read(r.BootstrapKubeconfig()))
	h.boot().awaitServing(h.name)
	r.awaitCondition(h, "Approved PlainKubelet")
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

func (r *hostsRig) testMissingPolicy() {
	r.Kubectl("delete", "validatingadmissionpolicy", "certrotor-no-auto-approval")
	r.Kubectl("patch", "validatingadmissionpolicybinding", "certrotor-revoked-hosts", "--type=merge", "-p", `{"spec":{"validationActions":["Audit"]}}`)
	replica := r.launchReady("--hosts")
	controlplane.Await(r.t, "both warnings", func() bool {
		return strings.Contains(replica.Log(), "host keys can be bypassed") && strings.Contains(replica.Log(), "revocation can be bypassed")
	})
	r.wantRefusal("its writes may still go through", "revoke", r.newHost().name)
}
