//go:build e2e

package e2e

import (
	"encoding/asn1"
	"encoding/pem"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/certrotor/certrotor/internal/cluster/hosts"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/pin"
	"github.com/certrotor/certrotor/internal/test/controlplane"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

const isRevoked, isEarlier = "this host is revoked", "since the name was revoked or removed"

func (r *hostsRig) testRevoke() {
	r.launchReady("--hosts", "--first-use")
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
	r.wantRefused(isRevoked, h.credential())
	r.wantVerdict(waiting, "Denied HostRevoked")
	r.Kubectl("apply", "--kustomize", "../deploy/hosts")
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: h.name}}
	if _, err := clientFor(h.path("kubeconfig")).CoreV1().Nodes().Create(r.t.Context(), node, metav1.CreateOptions{}); !strings.Contains(fmt.Sprint(err), isRevoked) {
		r.t.Errorf("registering again: %v", err)
	}
	check(r.t, other.write())
	thief, renamed := r.twin(h), r.newHost()
	r.Kubectl("delete", "node", renamed.name)
	for _, machine := range []keyedHost{thief, renamed} {
		machine.boot("--host-key", h.key)
		r.awaitCondition(machine, "Denied HostRevoked")
		machine.Kill()
	}

	r.wantRefusal("is revoked; give the host a new one", "add", h.name, h.publicKey, "--replace")
	r.wantRefusal("pass --replace", "add", h.name, thief.publicKey)
	if r.listed(h.name, hosts.Revoked).Fingerprints == nil {
		r.t.Error("it is not listed as revoked")
	}
	r.wantOutput("its revocation is lifted", "remove", h.name, "--force")
	check(r.t, h.write())
	r.wantRefusal("there is no host", "remove", h.name)
}

func (r *hostsRig) testEviction() {
	r.launchReady("--hosts")
	h := r.newServingHost()
	manifest := filepath.Join(r.t.TempDir(), "pods.yaml")
	testfiles.Write(manifest, []byte(strings.ReplaceAll(string(testfiles.Read("testdata/pods.yaml")), "HOST", h.name)))
	r.Kubectl("apply", "--filename", manifest)
	read := func() error {
		_, err := clientFor(h.path("kubeconfig")).CoreV1().Secrets("shop").Get(r.t.Context(), "volume", metav1.GetOptions{})
		return err
	}
	controlplane.Await(r.t, "the host to read its pod's Secret", func() bool { return read() == nil })

	r.wantOutput("Replace them:\n  shop/env\n  shop/env-from\n  shop/projected\n  shop/pull\n  shop/volume\n  storage/disk\nIt could act as", "revoke", h.name)
	if left := r.Kubectl("get", "nodes,pods", "--all-namespaces", "--output", "name"); strings.Contains(left, h.name) || !strings.Contains(left, "pod/elsewhere") || read() == nil {
		r.t.Errorf("it can still read, or these are left:\n%s", left)
	}

	r.Kubectl("apply", "--filename", manifest)
	controlplane.Await(r.t, "the host to read through a pod without a Node", func() bool { return read() == nil })
	r.wantOutput("  shop/volume\n", "enforce")
	if read() == nil {
		r.t.Error("it can still read")
	}
}

func (r *hostsRig) testManyRevocations() {
	var machines []keyedHost
	for range 6 {
		machines = append(machines, r.newHost())
	}
	var running sync.WaitGroup
	for _, h := range machines {
		running.Go(func() { r.wantOutput("its writes are refused", "revoke", h.name) })
	}
	running.Wait()
	for _, h := range machines {
		r.wantRefused(isRevoked, r.asNode(h.name))
	}

	// Names of the greatest length, in a field of any value, and a removed host whose time is over.
	secrets := r.Admin.CoreV1().Secrets(pin.Namespace)
	secret := testpki.Must(secrets.Get(r.t.Context(), pin.RevocationsName, metav1.GetOptions{}))
	before := secret.DeepCopy().Data
	long := func(i int) string { return fmt.Sprintf("%s%04d", strings.Repeat("a", 249), i) }
	for i := range 800 {
		secret.Data[long(i)] = nil
	}
	secret.Data["lapsed"] = pin.Revocation{Earlier: new(pin.EarlierHosts), Until: time.Now().Add(-time.Minute), Free: true}.Encode()
	testpki.Must(secrets.Update(r.t.Context(), secret, metav1.UpdateOptions{}))
	r.SetAddresses(long(1))
	r.wantOutput(long(1)+" is revoked, and still had a Node", "enforce")
	r.wantRefused(isRevoked, r.asNode(long(0)), r.asNode(long(799)))
	check(r.t, writeAs(r.t, r.asNode(long(800))))
	check(r.t, writeAs(r.t, r.asNode("lapsed")))
	secret.Data, secret.ResourceVersion = before, ""
	testpki.Must(secrets.Update(r.t.Context(), secret, metav1.UpdateOptions{}))
	r.hosts("enforce")
}

// withAnotherHash returns the same signed certificate in other bytes, which Go's parser lets pass.
func withAnotherHash(config *rest.Config) *rest.Config {
	block, _ := pem.Decode(config.CertData)
	var outer asn1.RawValue
	testpki.Must(asn1.Unmarshal(block.Bytes, &outer))
	outer.FullBytes, outer.Bytes = nil, slices.Concat(outer.Bytes, asn1.NullBytes)
	config = rest.CopyConfig(config)
	config.CertData = pemfile.EncodeCertificates(testpki.Must(asn1.Marshal(outer)))
	return config
}

func (r *hostsRig) testNewHardware() {
	r.launchReady("--hosts")
	old := r.newServingHost()
	var stolen []*rest.Config
	var revokedKeys []string
	for _, revoked := range []bool{false, true, true} {
		stolen = append(stolen, old.credential())
		check(r.t, old.renew())
		stolen = append(stolen, old.credential(), withAnotherHash(old.credential()))
		old.Kill()
		warning := "can read and write"
		if revoked {
			r.hosts("revoke", old.name)
			warning, revokedKeys = "cannot write", append(revokedKeys, old.publicKey)
		}
		next := r.twin(old)
		next.start()
		r.wantRefusal("pass --replace", "add", next.name, next.publicKey)
		r.wantOutput(warning, "add", next.name, next.publicKey, "--replace")
		r.SetAddresses(next.name, next.name)
		next.awaitServing(next.name)
		check(r.t, next.write())
		if revoked {
			r.wantRefused(isEarlier, stolen...)
		}
		for _, key := range revokedKeys {
			r.wantRefusal("is revoked", "add", next.name, key, "--replace")
			r.wantRefusal("is revoked", "add", "another", key)
		}
		old = next
	}
	check(r.t, old.renew())
	controlplane.Await(r.t, "a write after a renewal", func() bool { return old.write() == nil })

	// Lifting the latest revocation leaves the earlier ones.
	r.hosts("revoke", old.name)
	r.hosts("remove", old.name, "--force")
	r.wantRefusal("there is no host", "remove", old.name, "--force")
	check(r.t, old.write())
	r.wantRefused(isEarlier, stolen...)
	r.wantRefusal("remove "+old.name+" --earlier", "add", old.name, revokedKeys[0])
	r.wantOutput("no longer refused", "remove", old.name, "--earlier")
	check(r.t, writeAs(r.t, stolen[0]))
}

func (r *hostsRig) testRetire() {
	r.launchReady("--hosts", "--first-use")
	h, stolen, missed := r.newServingHost(), r.newServingHost(), r.newServingHost()
	r.hosts("revoke", stolen.name)
	for _, one := range []keyedHost{h, stolen, missed} {
		r.wantOutput("its name is free", "remove", one.name)
		r.wantRefused(isEarlier, one.credential())
		if left := r.hosts("list") + r.Kubectl("get", "nodes"); strings.Contains(left, one.name) || !strings.Contains(r.hosts("list", "--all"), one.name) {
			r.t.Errorf("%s is left, or not listed with --all:\n%s", one.name, left)
		}
	}
	r.wantRefusal("is revoked", "add", stolen.name, stolen.publicKey)
	r.hosts("revoke", missed.name)
	r.wantRefusal("is revoked", "add", "another", missed.publicKey)

	if h.renew("--timeout", "2s") == nil {
		r.t.Error("it came back by itself")
	}
	r.hosts("add", h.name, h.publicKey)
	check(r.t, h.renew())
	controlplane.Await(r.t, "a write by the host that is back", func() bool { return h.write() == nil })
}

func (r *hostsRig) testDeletingTheBase() {
	h := r.newHost()
	r.hosts("revoke", h.name)
	before := r.hosts("list", "--all")
	for _, args := range [][]string{
		{"--kustomize", "../deploy/hosts"}, {"--kustomize", "../deploy/hosts"},
		{"--namespace", pin.Namespace, "secret", pin.RevocationsName}, {"--raw", "/api/v1/namespaces/" + pin.Namespace + "/secrets"},
	} {
		args = append([]string{"--kubeconfig", r.AdminKubeconfig, "--cache-dir", r.Dir + "/kubectl", "delete"}, args...)
		if out, err := exec.Command(filepath.Join(r.Bin, "kubectl"), args...).CombinedOutput(); err == nil || !strings.Contains(string(out), "certrotor-keep-hosts") {
			r.t.Errorf("kubectl %s ended with %v:\n%s", args, err, out)
		}
	}
	r.wantRefused(isRevoked, r.asNode(h.name))
	if after := r.hosts("list", "--all"); after != before {
		r.t.Errorf("the hosts were\n%s\nand now are\n%s", before, after)
	}
}

func (r *hostsRig) testLostSecret() {
	h := r.newHost()
	r.hosts("revoke", h.name)
	backup := testpki.Must(r.Admin.CoreV1().Secrets(pin.Namespace).Get(r.t.Context(), pin.RevocationsName, metav1.GetOptions{}))
	r.Kubectl("delete", "validatingadmissionpolicybinding", "certrotor-keep-hosts")
	controlplane.Await(r.t, "the Secret to go", func() bool {
		return r.Admin.CoreV1().Secrets(pin.Namespace).Delete(r.t.Context(), pin.RevocationsName, metav1.DeleteOptions{}) == nil
	})
	r.wantRefusal("restore that Secret", "enforce")
	r.wantRefusal("restore that Secret", "revoke", r.newHost().name)
	r.wantRefused(isRevoked, r.asNode(h.name))
	backup.ResourceVersion = ""
	testpki.Must(r.Admin.CoreV1().Secrets(pin.Namespace).Create(r.t.Context(), backup, metav1.CreateOptions{}))

	r.Kubectl("--namespace", pin.Namespace, "patch", "role", pin.SuccessorsName, "--patch", `{"rules":[{"apiGroups":[""],"resources":["configmaps"],"verbs":["patch"]}]}`)
	r.hosts("enforce")
	if role := r.Kubectl("--namespace", pin.Namespace, "get", "role", pin.SuccessorsName, "--output", "jsonpath={.rules}"); strings.Contains(role, "configmaps") {
		r.t.Errorf("nodes keep the rules %s", role)
	}
}

// checkout returns the source of a release, and its program.
func checkout(t testing.TB, commit string) (dir, program string) {
	dir = t.TempDir()
	cmd := exec.Command("sh", "-ec", `git archive "$1" | tar -x -C "$2"; cp go.work go.work.sum "$2"
		cd "$2"; go build -trimpath -ldflags='-s -w' ./cmd/certrotor`, "sh", commit, dir)
	cmd.Dir, cmd.Env = "..", append(os.Environ(), "CGO_ENABLED=0")
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("build %s: %v\n%s", commit, err, out)
	}
	return dir, filepath.Join(dir, "certrotor")
}

func TestPinsAndRevocationsOfRelease70e382dHoldThroughUpgradeAndUninstall(t *testing.T) {
	source, old := checkout(t, "70e382d")
	r := &hostsRig{approverRig: approverRig{Cluster: controlplane.Start(t, controlplane.Options{}), t: t}}
	release := func(chart string, args ...string) (string, error) {
		return helm(append([]string{"upgrade", "--install", "certrotor", chart, "--kubeconfig", r.AdminKubeconfig, "--set", requiredValues}, args...)...)
	}
	must := func(out string, err error) string {
		t.Helper()
		if err != nil {
			t.Fatalf("%v\n%s", err, out)
		}
		return out
	}
	oldHosts := func(args ...string) string {
		out, err := exec.Command(old, slices.Concat([]string{"hosts"}, args, []string{"--kubeconfig", r.AdminKubeconfig})...).Output()
		return must(string(out), err)
	}
	approve := func(program string) *controlplane.Process {
		kubeconfig := r.ServiceAccountKubeconfig("default", approverName)
		return controlplane.StartProcess(t, exec.Command(program, "approve", "--hosts", "--allow-cidr", "127.0.0.0/9", "--kubeconfig", kubeconfig))
	}

	must(release(source+"/deploy", "--set", "hostKeys.enabled=true"))
	r.shared = []byte(oldHosts("kubeconfig"))
	approver, kept, stolen := approve(old), r.newHost(), r.newHost()
	for _, h := range []keyedHost{kept, stolen} {
		oldHosts("add", h.name, h.publicKey)
		h.program = old
		h.start().awaitServing(h.name)
	}
	oldHosts("revoke", stolen.name)
	controlplane.Await(t, "the revocation", func() bool { return stolen.write() != nil })
	before := oldHosts("list")
	approver.Kill()
	r.Kubectl("delete", "csr", "--all")

	if out, err := release("../deploy"); err == nil || !strings.Contains(out, "would turn host keys off") {
		t.Fatalf("an upgrade without hostKeys.enabled ended with %v:\n%s", err, out)
	}
	must(release("../deploy", "--reset-then-reuse-values"))
	approver = approve(binary)
	controlplane.Await(t, "the advice", func() bool { return strings.Contains(approver.Log(), "certrotor hosts enforce") })
	time.Sleep(2 * time.Second)
	r.wantRefused(isRevoked, stolen.credential())
	if after := r.hosts("list"); after != before {
		t.Errorf("the hosts were\n%s\nand now are\n%s", before, after)
	}
	check(t, kept.renew())

	r.wantOutput(stolen.name+" is revoked, and still had a Node", "enforce")
	next := r.twin(stolen)
	r.hosts("add", next.name, next.publicKey, "--replace")
	r.SetAddresses(next.name, next.name)
	next.start().awaitServing(next.name)
	r.hosts("revoke", kept.name)

	must(release("../deploy", "--set", "hostKeys.enabled=false"))
	must(helm("uninstall", "certrotor", "--kubeconfig", r.AdminKubeconfig))
	time.Sleep(2 * time.Second)
	r.wantRefused(isRevoked, kept.credential())
	r.wantRefused(isEarlier, stolen.credential())
	check(t, next.write())
}

// BenchmarkRevocations reports the API server's CPU for a write with 4,000 revocations, as a ratio to that with none.
func BenchmarkRevocations(b *testing.B) {
	r := newHostsRig(b)
	data := map[string][]byte{}
	for i := range 4000 {
		data[fmt.Sprint("worker-", i)] = pin.Revocation{Fingerprints: []string{fmt.Sprintf("SHA256:%043d", i)}, CertificateExpires: time.Now()}.Encode()
	}
	secrets := r.Admin.CoreV1().Secrets(pin.Namespace)
	testpki.Must(secrets.Create(b.Context(), &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: pin.RevocationsName}}, metav1.CreateOptions{}))
	writers := map[string]*rest.Config{"admin": r.AdminConfig, "node": r.asNode("healthy")}
	cpu := map[string]*[2]time.Duration{"admin": {}, "node": {}}
	// The two states take turns, so that a drift of the machine falls on both.
	for round := range 8 {
		secret := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: pin.RevocationsName}, Data: []map[string][]byte{nil, data}[round%2]}
		testpki.Must(secrets.Update(b.Context(), secret, metav1.UpdateOptions{}))
		r.hosts("enforce")
		time.Sleep(3 * time.Second)
		for who, config := range writers {
			start := r.APIServerCPU()
			for range 1000 {
				check(b, writeAs(b, config))
			}
			cpu[who][round%2] += r.APIServerCPU() - start
		}
	}
	for who, used := range cpu {
		b.ReportMetric(float64(used[1])/float64(used[0]), who+"-cpu-ratio")
	}
}
