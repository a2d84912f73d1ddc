//go:build e2e

package e2e

import (
	"bytes"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	certv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/certrotor/certrotor/internal/chain"
	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/kubeconfig"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/test/controlplane"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

const customSigner, signerBundle = "example.com/internal", "configmap:certrotor-system/signer-ca/ca.crt"

// A signerRig is a control plane with the chart, by the values in docs/signer.md. It runs the Deployment's command itself.
type signerRig struct {
	*controlplane.Cluster
	t    *testing.T
	args []string
	// node is the kubeconfig of node-1.
	node string
}

func newSignerRig(t *testing.T) signerRig {
	r, values := signerRig{Cluster: controlplane.Start(t, controlplane.Options{}), t: t}, t.TempDir()+"/values.yaml"
	testfiles.Write(values, []byte(`signer: {allowDNS: ['{node}\.db\.example\.com']}`))
	if out, err := helm("install", "certrotor", "../deploy", "--kubeconfig", r.AdminKubeconfig, "--namespace", approverNamespace, "--create-namespace",
		"--set", requiredValues, "--set", trustJob+",trust.jobs.shop.to={secret:default/copy/ca.crt}", "--values", values); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	deployment := decode[appsv1.Deployment]([]byte(r.Kubectl("--namespace", approverNamespace, "get", "deployment", "certrotor-signer", "--output", "json")))
	r.args = slices.DeleteFunc(deployment.Spec.Template.Spec.Containers[0].Args, func(arg string) bool { return strings.HasPrefix(arg, "--metrics-addr") })
	r.args = append(r.args, "--kubeconfig", r.ServiceAccountKubeconfig(approverNamespace, "certrotor-signer"))
	r.SetAddresses("node-1", "127.0.0.2")
	r.node = nodeCredentials(t, r.Cluster)
	return r
}

func (r signerRig) launch(flags ...string) approverReplica {
	addr := controlplane.FreeAddr()
	return approverReplica{start(r.t, slices.Concat(r.args, flags, []string{"--metrics-addr", addr})...), addr}
}

// request returns the arguments with which node-1 asks.
func (r signerRig) request(dir, name string, flags ...string) []string {
	return append([]string{"request", "--signer", customSigner, "--usage", "server auth", "--dns", name, "--kubeconfig", r.node, "--cert-dir", dir}, flags...)
}

// secret is empty if it is missing.
func (r signerRig) secret(namespace, name string) *corev1.Secret {
	found, _ := r.Admin.CoreV1().Secrets(namespace).Get(r.t.Context(), name, metav1.GetOptions{})
	return found
}

func (r signerRig) give(ca testpki.Pair, bundle []byte) {
	secrets := r.Admin.CoreV1().Secrets(approverNamespace)
	_ = secrets.Delete(r.t.Context(), "signer-ca", metav1.DeleteOptions{})
	testpki.Must(secrets.Create(r.t.Context(), &corev1.Secret{
		ObjectMeta: metav1.ObjectMeta{Name: "signer-ca"}, Data: map[string][]byte{"tls.crt": ca.Cert, "tls.key": ca.Key, "ca.crt": bundle},
	}, metav1.CreateOptions{}))
}

// awaitFiles wants a pair that verifies under the ca.crt beside it, which must be bundle.
func awaitFiles(t *testing.T, dir string, bundle func() []byte) {
	t.Helper()
	controlplane.Await(t, "files under the bundle", func() bool {
		pair, err := pemfile.LoadPair(dir+"/tls.crt", dir+"/tls.key")
		cas, _ := pemfile.ParseBundle(bundle())
		return err == nil && bytes.Equal(testfiles.Read(dir+"/ca.crt"), bundle()) && chain.EndsIn(pair, cas.Certificates)
	})
}

func TestSigner(t *testing.T) {
	r := newSignerRig(t)
	ownBundle := func() []byte { return r.secret(approverNamespace, "signer-ca").Data["ca.crt"] }
	step := func(name string, test func(signerRig, *testing.T)) {
		t.Run(name, func(t *testing.T) {
			r := r
			r.t = t
			test(r, t)
			r.Kubectl("delete", "csr", "--all")
		})
	}

	step("a dry run writes nothing", func(r signerRig, t *testing.T) {
		replica := r.launch("--dry-run")
		start(t, r.request(t.TempDir(), "node-1.db.example.com")...)
		awaitLines(t, replica.Process, "would approve", 1)
		if left := r.Kubectl("get", "csr", "--output", "jsonpath={..conditions}") + r.Kubectl("get", "secret,configmap", "signer-ca", "--ignore-not-found", "--namespace", approverNamespace); left != "" {
			t.Error(left)
		}
	})

	step("replicas make one CA, and another when it is deleted", func(r signerRig, t *testing.T) {
		dir, made := t.TempDir(), 0
		replicas := []approverReplica{r.launch(), r.launch(), r.launch()}
		start(t, r.request(dir, "node-1.db.example.com", "--out-dir", dir+"/out", "--out-ca", signerBundle)...)
		awaitFiles(t, dir+"/out", ownBundle)
		for _, replica := range replicas {
			controlplane.Await(t, "a ready signer", func() bool { return replica.get("/readyz") == "ok\n" })
			made += strings.Count(replica.Log(), "made a CA")
		}
		first := ownBundle()
		if out, err := exec.Command("openssl", "verify", "-x509_strict", "-CAfile", dir+"/out/ca.crt", dir+"/out/tls.crt").CombinedOutput(); err != nil || made != 1 {
			t.Errorf("%d CAs were made: %v %s", made, err, out)
		}
		r.Kubectl("--namespace", approverNamespace, "delete", "secret", "signer-ca")
		if awaitFiles(t, dir+"/out", ownBundle); bytes.Equal(first, ownBundle()) {
			t.Error("the deleted CA is back")
		}
	})

	step("an approval by hand is held to the rules", func(r signerRig, t *testing.T) {
		good, bad := start(t, r.request(t.TempDir(), "node-1.db.example.com")...), start(t, r.request(t.TempDir(), "node-2.db.example.com")...)
		awaitLines(t, good, "waiting for approval", 1)
		awaitLines(t, bad, "waiting for approval", 1)
		r.Kubectl(append([]string{"certificate", "approve"}, strings.Fields(r.Kubectl("get", "csr", "--output", "name"))...)...)
		r.launch()
		awaitLines(t, good, "got a new certificate", 1)
		awaitLines(t, bad, "failed at the signer", 1)
		awaitLines(t, bad, "was denied", 1)
	})

	step("a Secret gets ca.crt, labels and annotations", func(r signerRig, t *testing.T) {
		r.launch("--allow-dns", `web\.test for user:admin`)
		for _, label := range []string{"a", "b", "after a new CA"} {
			if before := ownBundle(); len(label) > 1 {
				r.Kubectl("--namespace", approverNamespace, "delete", "secret", "signer-ca")
				controlplane.Await(t, "a new bundle", func() bool {
					return !bytes.Equal(before, ownBundle()) && r.Kubectl("--namespace", approverNamespace, "get", "configmap", "signer-ca", "--output", `jsonpath={.data.ca\.crt}`)+"\n" == string(ownBundle())
				})
				label = "c"
			}
			out, code := run(t, "request", "--once", "--timeout", "1m", "--kubeconfig", r.AdminKubeconfig, "--signer", customSigner, "--usage", "server auth", "--dns", "web.test",
				"--secret", "default/web", "--out-ca", signerBundle, "--secret-label", "team="+label, "--secret-annotation", "note=x,y")
			if got := r.secret("default", "web"); code != 0 || !bytes.Equal(got.Data["ca.crt"], ownBundle()) || got.Labels["team"] != label || got.Annotations["note"] != "x,y" {
				t.Errorf("exit code %d, and %v:\n%s", code, got.ObjectMeta, out)
			} else if cas, _ := pemfile.ParseBundle(ownBundle()); !chain.EndsIn(testpki.Must(pemfile.ParsePair(nil, got.Data["tls.crt"], got.Data["tls.key"])), cas.Certificates) {
				t.Errorf("the Secret has a certificate from another CA:\n%s", out)
			}
		}
	})

	step("a given CA is followed, and never written", func(r signerRig, t *testing.T) {
		dir, root, other := t.TempDir(), testpki.NewCA("root"), testpki.NewCA("other")
		r.give(root.Intermediate("given"), root.Cert)
		replica := r.launch()
		start(t, r.request(dir, "node-1.db.example.com", "--out-dir", dir+"/out", "--out-ca", signerBundle)...)
		awaitFiles(t, dir+"/out", func() []byte { return root.Cert })
		r.give(r.CA, nil)
		controlplane.Await(t, "the refusal", func() bool { return strings.Contains(replica.get("/readyz"), "the cluster's own CA") })
		r.give(other, nil)
		awaitFiles(t, dir+"/out", func() []byte { return other.Cert })
		if keys := len(r.secret(approverNamespace, "signer-ca").Data); keys != 3 || strings.Contains(replica.Log(), "made a CA") {
			t.Errorf("the Secret has %d keys", keys)
		}
	})

	step("what is refused at the start", func(r signerRig, t *testing.T) {
		below := r.CA.Intermediate("below")
		testfiles.Write(r.Dir+"/below.pem", below.Cert, below.Key)
		for flag, want := range map[string]string{
			"--ca=file:" + r.Dir + "/signer.crt": "the cluster's own CA", "--ca=file:" + r.Dir + "/below.pem": "the cluster's own CA",
			"--ca=file:" + r.Dir + "/api.crt": "not a CA", "--signer=kubernetes.io/kube-apiserver-client": "Kubernetes' own", "--allow-usage=cert sign": "cannot be allowed",
		} {
			if out, code := run(t, append(slices.Clone(r.args), flag)...); code != 1 || !strings.Contains(out, want) {
				t.Errorf("%s: exit code %d\n%s", flag, code, out)
			}
		}
		token := &corev1.Secret{Type: corev1.SecretTypeServiceAccountToken, ObjectMeta: metav1.ObjectMeta{Name: "signer-ca", Annotations: map[string]string{corev1.ServiceAccountNameKey: approverName}}}
		r.Kubectl("--namespace", approverNamespace, "delete", "secret", "signer-ca")
		conn := testpki.Must(kube.Connect(testpki.Must(kubeconfig.Find(r.args[len(r.args)-1], ""))))
		if _, err := kube.Secrets().On(conn, approverNamespace).Apply(t.Context(), token, "test", true); !strings.Contains(fmt.Sprint(err), "only Opaque and TLS") {
			t.Errorf("the signer asked for the approver's token, and got %v", err)
		}
		as := "--as=system:serviceaccount:" + approverNamespace + ":certrotor-signer"
		if rights := r.Kubectl("auth", "can-i", "--list", as, "--namespace", approverNamespace); strings.Count(rights, "secrets") != 1 || strings.Count(rights, "[signer-ca]") < 2 {
			t.Error(rights)
		}
	})

	step("approve leaves the signing to another", func(r signerRig, t *testing.T) {
		start(t, "approve", "--kubeconfig", r.AdminKubeconfig, "--signer", customSigner, "--allow-dns", `{node}\.test`, "--allow-cidr", "127.0.0.0/24")
		awaitLines(t, start(t, r.request(t.TempDir(), "node-2.test")...), "was denied", 1)
		start(t, r.request(t.TempDir(), "node-1.test", "--ip", "127.0.0.2")...)
		controlplane.Await(t, "the approval", func() bool { return strings.Contains(r.Kubectl("get", "csr"), "Approved") })
		if requests := r.Kubectl("get", "csr"); strings.Contains(requests, "Issued") {
			t.Error(requests)
		}
	})

	step("trust writes one key of a Secret", func(r signerRig, t *testing.T) {
		job := []string{"trust", "--once", "--kubeconfig", r.ServiceAccountKubeconfig(approverNamespace, "certrotor-trust-shop"), "--from", "file:" + r.Dir + "/ca.crt", "--to"}
		for _, key := range []string{"one.crt", "two.crt", "one.crt"} {
			if out, code := run(t, append(job, "secret:default/copy/"+key)...); code != 0 {
				t.Fatal(out)
			}
		}
		r.Kubectl("patch", "secret", "copy", "--patch", fmt.Sprintf(`{"stringData": {"tls.key": %q}}`, r.CA.Key))
		out, code := run(t, append(job, "secret:default/copy/tls.key")...)
		if data := r.secret("default", "copy").Data; code != 1 || !bytes.Equal(data["tls.key"], r.CA.Key) || !bytes.Equal(data["one.crt"], r.CA.Cert) || !bytes.Equal(data["two.crt"], r.CA.Cert) {
			t.Errorf("exit code %d, with %d keys:\n%s", code, len(data), out)
		}
	})
}

// BenchmarkSigner has 6,000 pending CSRs issued by kube-controller-manager's signer with certrotor approve,
// and by certrotor sign. Each side gets a fresh control plane, since a fuller one is slower.
func BenchmarkSigner(b *testing.B) {
	const limitMiB = 80
	var peer, ours, peakMiB float64
	b.Run("built-in", func(b *testing.B) { peer, _ = issueBacklog(b, servingSigner, "approve", "--allow-cidr", "127.0.0.0/9") })
	b.Run("sign", func(b *testing.B) {
		ours, peakMiB = issueBacklog(b, customSigner, "sign", "--signer", customSigner, "--ca", "secret:default/ca", "--allow-dns", "{node}",
			"--allow-common-name", "system:node:{node}", "--allow-organization", "system:nodes for group:system:nodes")
	})
	b.Run("ratio", func(b *testing.B) {
		b.ReportMetric(0, "ns/op")
		b.ReportMetric(peer, "built-in-s")
		b.ReportMetric(ours, "sign-s")
		b.ReportMetric(ours/peer, "ratio")
		b.ReportMetric(peakMiB, "peak-RSS-MiB")
		if peakMiB >= limitMiB {
			b.Errorf("the signer took %.1f MiB, want less than %d", peakMiB, limitMiB)
		}
	})
}

// issueBacklog files a CSR for each of 6,000 Nodes, and times the command from its start until the last is issued.
func issueBacklog(b *testing.B, signer string, command ...string) (seconds, peakMiB float64) {
	const size = 6000
	r := newApproverRig(b)
	r.signer = signer
	r.forEachNode(size, func(node *corev1.Node) error {
		if _, err := r.Admin.CoreV1().Nodes().Create(b.Context(), node, metav1.CreateOptions{}); err != nil {
			return err
		}
		_, err := r.file(b.Context(), r.asNode(node.Name), node.Name, node.Name)
		return err
	})
	requests := r.Admin.CertificatesV1().CertificateSigningRequests()
	version := testpki.Must(requests.List(b.Context(), metav1.ListOptions{Limit: 1})).ResourceVersion
	watch, began := testpki.Must(requests.Watch(b.Context(), metav1.ListOptions{ResourceVersion: version})), time.Now()
	defer watch.Stop()
	p := controlplane.StartProcess(b, exec.Command(binary, append(command, "--kubeconfig", r.AdminKubeconfig)...))
	defer p.Terminate()
	for issued := 0; issued < size; {
		if len((<-watch.ResultChan()).Object.(*certv1.CertificateSigningRequest).Status.Certificate) > 0 {
			issued++
		}
	}
	return time.Since(began).Seconds(), p.MemoryMiB("VmHWM")
}
