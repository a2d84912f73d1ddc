//go:build e2e

package e2e

import (
	"encoding/json"
	"os/exec"
	"slices"
	"strings"
	"testing"

	certv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/certrotor/certrotor/internal/cluster/hosts"
	"github.com/certrotor/certrotor/internal/test/controlplane"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

// A hostsRig has deploy/hosts applied, and also the bindings that let kube-controller-manager approve.
type hostsRig struct {
	approverRig
	shared []byte
}

func newHostsRig(t testing.TB) *hostsRig {
	r := &hostsRig{approverRig: *newApproverRig(t)}
	r.Kubectl("apply", "--warnings-as-errors", "--kustomize", "../deploy/hosts")
	r.Kubectl("apply", "--kustomize", "../deploy/bootstrap")
	r.shared = []byte(r.hosts("kubeconfig"))
	r.awaitPolicy()
	return r
}

// awaitPolicy waits until the API server has loaded the policy, and refuses an automatic approval.
func (r *hostsRig) awaitPolicy() {
	request := r.request(r.ask("probe", "probe"))
	request.ObjectMeta, request.Spec.SignerName = metav1.ObjectMeta{GenerateName: "probe-"}, clientSigner
	requests := r.Admin.CertificatesV1().CertificateSigningRequests()
	request = testpki.Must(requests.Create(r.t.Context(), request, metav1.CreateOptions{}))
	request.Status.Conditions = []certv1.CertificateSigningRequestCondition{{Type: certv1.CertificateApproved, Status: "True", Reason: "AutoApproved"}}
	controlplane.Await(r.t, "the admission policy", func() bool {
		_, err := requests.UpdateApproval(r.t.Context(), request.Name, request, metav1.UpdateOptions{DryRun: []string{metav1.DryRunAll}})
		return err != nil && strings.Contains(err.Error(), "certrotor-no-auto-approval")
	})
	r.Kubectl("delete", "csr", "--all")
}

// try runs "certrotor hosts" as the administrator.
func (r *hostsRig) try(args ...string) (output string, err error) {
	out, err := exec.Command(binary, slices.Concat([]string{"hosts"}, args, []string{"--kubeconfig", r.AdminKubeconfig})...).CombinedOutput()
	return string(out), err
}

func (r *hostsRig) hosts(args ...string) string {
	r.t.Helper()
	out, err := r.try(args...)
	if err != nil {
		r.t.Fatalf("hosts %s: %v\n%s", args, err, out)
	}
	return out
}

func (r *hostsRig) wantOutput(want string, args ...string) {
	r.t.Helper()
	if out := r.hosts(args...); !strings.Contains(out, want) {
		r.t.Errorf("hosts %s lacks %q:\n%s", args, want, out)
	}
}

func (r *hostsRig) wantRefusal(want string, args ...string) {
	r.t.Helper()
	if out, err := r.try(args...); err == nil || !strings.Contains(out, want) {
		r.t.Errorf("hosts %s ended with %v, want %q:\n%s", args, err, want, out)
	}
}

// listed returns the host's line in this state, or the zero Host.
func (r *hostsRig) listed(name, state string) hosts.Host {
	var list struct{ Hosts []hosts.Host }
	check(r.t, json.Unmarshal([]byte(r.hosts("list", "-o", "json")), &list))
	for _, host := range list.Hosts {
		if host.Name == name && host.State == state {
			return host
		}
	}
	return hosts.Host{}
}

// A keyedHost is a machine with the shared credential and a key of its own.
type keyedHost struct {
	*machine
	key, publicKey string
}

func (r *hostsRig) newHost() keyedHost {
	dir := r.t.TempDir()
	h := keyedHost{fleet{r.Cluster, r.shared}.newMachine(r.t), dir + "/host.key", dir + "/host.pub"}
	r.SetAddresses(h.name, h.name)
	testfiles.Write(h.publicKey, testpki.Must(exec.Command(binary, "hosts", "key", "--host-key", h.key).Output()))
	return h
}

// twin is other hardware that claims the host's name.
func (r *hostsRig) twin(h keyedHost) keyedHost {
	twin := r.newHost()
	twin.name = h.name
	return twin
}

func (r *hostsRig) newServingHost(flags ...string) keyedHost {
	h := r.newHost()
	r.hosts("add", h.name, h.publicKey)
	h.start(flags...).awaitServing(h.name)
	return h
}

func (h keyedHost) start(flags ...string) *machine {
	return h.boot(append(flags, "--host-key", h.key)...)
}

// awaitCondition waits for a client request with a condition such as "Denied BadProof".
func (r *hostsRig) awaitCondition(h keyedHost, want string) {
	r.t.Helper()
	controlplane.Await(r.t, "a request that is "+want, func() bool {
		return slices.ContainsFunc(h.requests(clientSigner), func(request certv1.CertificateSigningRequest) bool { return r.conditions(request.Name) == want })
	})
}

func clientFor(kubeconfig string) *kubernetes.Clientset {
	return kubernetes.NewForConfigOrDie(testpki.Must(clientcmd.BuildConfigFromFlags("", kubeconfig)))
}

// write files an Event with the host's own certificate, which needs no Node.
func (h keyedHost) write() error {
	return writeAs(h.t, testpki.Must(clientcmd.BuildConfigFromFlags("", h.path("kubeconfig"))))
}

func writeAs(t testing.TB, config *rest.Config) error {
	event := &corev1.Event{ObjectMeta: metav1.ObjectMeta{GenerateName: "probe-"}}
	_, err := kubernetes.NewForConfigOrDie(config).CoreV1().Events("default").Create(t.Context(), event, metav1.CreateOptions{})
	return err
}

// credential is a copy of the host's present client certificate and key.
func (h keyedHost) credential() *rest.Config {
	pair := testfiles.Read(h.path("kubelet-client-current.pem"))
	return &rest.Config{Host: h.URL, TLSClientConfig: rest.TLSClientConfig{CAData: h.CA.Cert, CertData: pair, KeyData: pair}}
}

func (r *hostsRig) wantRefused(want string, credentials ...*rest.Config) {
	r.t.Helper()
	for i, config := range credentials {
		if err := writeAs(r.t, config); !apierrors.IsForbidden(err) || !strings.Contains(err.Error(), want) {
			r.t.Errorf("a write with certificate %d ended with %v, want %q", i, err, want)
		}
	}
}

func (h keyedHost) renew(flags ...string) error {
	return exec.Command(binary, append([]string{"renew", h.path("kubelet-client-current.pem")}, flags...)...).Run()
}

// awaitRequest returns the name of the host's first client CSR.
func (h keyedHost) awaitRequest() string {
	controlplane.Await(h.t, "a CSR", func() bool { return len(h.requests(clientSigner)) > 0 })
	return h.requests(clientSigner)[0].Name
}
