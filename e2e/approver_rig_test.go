//go:build e2e

package e2e

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"

	certv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	certclient "k8s.io/client-go/kubernetes/typed/certificates/v1"
	"k8s.io/client-go/rest"

	"github.com/certrotor/certrotor/internal/test/controlplane"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

const (
	approverNamespace = "certrotor-system"
	approverName      = "certrotor-approver"
	approverUser      = "system:serviceaccount:" + approverNamespace + ":" + approverName
)

// An approverRig is a control plane with deploy/approver applied. It has no
// kubelet, so it runs the Deployment's command itself.
type approverRig struct {
	*controlplane.Cluster
	t          testing.TB
	kubeconfig string
	pod        corev1.PodSpec
	env        []string
	// signer is the one that file asks, if not kubelet-serving.
	signer string
}

func newApproverRig(t testing.TB) *approverRig {
	r := &approverRig{Cluster: controlplane.Start(t, controlplane.Options{}), t: t}
	r.Kubectl("apply", "--warnings-as-errors", "--kustomize", "../deploy/approver")
	r.kubeconfig = r.ServiceAccountKubeconfig(approverNamespace, approverName)
	r.pod = testpki.Must(r.Admin.AppsV1().Deployments(approverNamespace).Get(t.Context(), approverName, metav1.GetOptions{})).Spec.Template.Spec
	settings := r.pod.Containers[0].EnvFrom[0].ConfigMapRef.Name
	for key, value := range testpki.Must(r.Admin.CoreV1().ConfigMaps(approverNamespace).Get(t.Context(), settings, metav1.GetOptions{})).Data {
		r.env = append(r.env, key+"="+value)
	}
	return r
}

// command is the Deployment's, with the service account's token and a port on loopback.
func (r *approverRig) command(addr string, flags ...string) *exec.Cmd {
	args := slices.DeleteFunc(slices.Clone(r.pod.Containers[0].Args), func(arg string) bool { return strings.HasPrefix(arg, "--metrics-addr=") })
	cmd := exec.Command(binary, slices.Concat(args, []string{"--kubeconfig", r.kubeconfig, "--metrics-addr", addr}, flags)...)
	cmd.Env = append(os.Environ(), r.env...)
	return cmd
}

// launch starts a replica for the nodes in 127.0.0.0/9, where the Service IP lies too.
func (r *approverRig) launch(flags ...string) approverReplica {
	addr := controlplane.FreeAddr()
	cmd := r.command(addr, flags...)
	cmd.Env = append(cmd.Env, "CERTROTOR_ALLOW_CIDR=127.0.0.0/9,fd00::/64")
	return approverReplica{controlplane.StartProcess(r.t, cmd), addr}
}

func (r *approverRig) launchReady(flags ...string) approverReplica {
	replica, probe := r.launch(flags...), r.pod.Containers[0].ReadinessProbe.HTTPGet.Path
	controlplane.Await(r.t, "a ready approver", func() bool { return replica.get(probe) == "ok\n" })
	return replica
}

func (r *approverRig) as(user string, groups ...string) *rest.Config {
	config := rest.CopyConfig(r.AdminConfig)
	config.Impersonate = rest.ImpersonationConfig{UserName: user, Groups: groups}
	return config
}

func (r *approverRig) asNode(node string) *rest.Config {
	return r.as("system:node:"+node, "system:nodes")
}

// file sends the request that node's kubelet would, but as the user of who.
func (r *approverRig) file(ctx context.Context, who *rest.Config, node string, names ...string) (name string, err error) {
	template := &x509.CertificateRequest{Subject: pkix.Name{CommonName: "system:node:" + node, Organization: []string{"system:nodes"}}}
	for _, name := range names {
		if ip := net.ParseIP(name); ip != nil {
			template.IPAddresses = append(template.IPAddresses, ip)
		} else {
			template.DNSNames = append(template.DNSNames, name)
		}
	}
	der := testpki.Must(x509.CreateCertificateRequest(rand.Reader, template, testpki.NewKey()))
	created, err := certclient.NewForConfigOrDie(who).CertificateSigningRequests().Create(ctx, &certv1.CertificateSigningRequest{
		ObjectMeta: metav1.ObjectMeta{Name: "csr-" + strings.ToLower(rand.Text()), Labels: map[string]string{"node": node}},
		Spec: certv1.CertificateSigningRequestSpec{
			SignerName: cmp.Or(r.signer, certv1.KubeletServingSignerName), Usages: []certv1.KeyUsage{certv1.UsageDigitalSignature, certv1.UsageServerAuth},
			Request: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE REQUEST", Bytes: der}),
		},
	}, metav1.CreateOptions{})
	return created.Name, err
}

func (r *approverRig) ask(node string, names ...string) (name string) {
	return testpki.Must(r.file(r.t.Context(), r.asNode(node), node, names...))
}

func (r *approverRig) request(name string) *certv1.CertificateSigningRequest {
	return testpki.Must(r.Admin.CertificatesV1().CertificateSigningRequests().Get(r.t.Context(), name, metav1.GetOptions{}))
}

// conditions returns those of a request, each as "Type Reason", but for the one that tells why it waits.
func (r *approverRig) conditions(name string) string {
	var list []string
	for _, condition := range r.request(name).Status.Conditions {
		if condition.Type != "Waiting" {
			list = append(list, string(condition.Type)+" "+condition.Reason)
		}
	}
	return strings.Join(list, ", ")
}

func (r *approverRig) wantVerdict(name, want string) {
	r.t.Helper()
	controlplane.Await(r.t, "the verdict "+want, func() bool { return r.conditions(name) != "" })
	if got := r.conditions(name); got != want {
		r.t.Errorf("the request is %s, want %s", got, want)
	}
}

// wantIssued waits until kube-controller-manager has acted on an approval.
func (r *approverRig) wantIssued(name string) {
	r.t.Helper()
	r.wantVerdict(name, "Approved NodeOwnsNames")
	controlplane.Await(r.t, "a certificate", func() bool { return len(r.request(name).Status.Certificate) > 0 })
}

// wantLeftPending waits until replica has logged text about a request, which must have no condition.
func (r *approverRig) wantLeftPending(replica approverReplica, name, text string) {
	r.t.Helper()
	controlplane.Await(r.t, text+" in the log", func() bool {
		return slices.ContainsFunc(strings.Split(replica.Log(), "\n"), func(line string) bool {
			return strings.Contains(line, name) && strings.Contains(line, text)
		})
	})
	if got := r.conditions(name); got != "" {
		r.t.Errorf("the request is %s, want it pending with %s", got, text)
	}
}

type approverReplica struct {
	*controlplane.Process
	addr string
}

// get returns a page of the replica's plain port, or nothing if that is closed.
func (p approverReplica) get(path string) string {
	response, err := http.Get("http://" + p.addr + path)
	if err != nil {
		return ""
	}
	defer func() { _ = response.Body.Close() }()
	body, _ := io.ReadAll(response.Body)
	return string(body)
}

// metric panics if the replica has no such sample.
func (p approverReplica) metric(sample string) float64 {
	_, value, _ := strings.Cut(p.get("/metrics"), "\n"+sample+" ")
	value, _, _ = strings.Cut(value, "\n")
	return testpki.Must(strconv.ParseFloat(value, 64))
}

func (p approverReplica) approvals() int {
	return int(p.metric(`certrotor_approver_verdicts_total{reason="NodeOwnsNames",verdict="approve"}`))
}
