//go:build e2e

package e2e

import (
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"net"
	"os/exec"
	"slices"
	"strings"
	"testing"

	authorizationv1 "k8s.io/api/authorization/v1"
	certv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/util/certificate"

	"github.com/certrotor/certrotor/internal/test/controlplane"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

// The parts share a control plane, and each stops its replicas when it ends.
func TestApprover(t *testing.T) {
	rig := newApproverRig(t)
	for _, part := range []struct {
		name string
		test func(*approverRig)
	}{
		{"the manifests", (*approverRig).testManifests},
		{"two replicas", (*approverRig).testTwoReplicas},
		{"verdicts", (*approverRig).testVerdicts},
		{"agents", (*approverRig).testAgents},
		{"the kubelet's manager", (*approverRig).testKubeletManager},
		{"withheld verdicts", (*approverRig).testWithheldVerdicts},
		{"missing roles", (*approverRig).testMissingRoles},
		{"an outage", (*approverRig).testOutage},
		{"a pause", (*approverRig).testPause},
		{"stalled clients", (*approverRig).testStalledClients},
		{"large requests", (*approverRig).testLargeRequests},
	} {
		t.Run(part.name, func(t *testing.T) {
			r := *rig
			r.t = t
			part.test(&r)
		})
	}
}

func (r *approverRig) testManifests() {
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "approver"}, Spec: r.pod}
	if _, err := r.Admin.CoreV1().Pods(approverNamespace).Create(r.t.Context(), pod, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}}); err != nil {
		r.t.Errorf("the pod is not admitted: %v", err)
	}
	unset := controlplane.StartProcess(r.t, r.command(controlplane.FreeAddr()))
	controlplane.Await(r.t, "a refusal to start", func() bool { return strings.Contains(unset.Log(), "--allow-cidr is required") })

	for _, action := range []authorizationv1.ResourceAttributes{
		{Verb: "approve", Group: certv1.GroupName, Resource: "signers", Name: certv1.KubeAPIServerClientKubeletSignerName},
		{Verb: "sign", Group: certv1.GroupName, Resource: "signers", Name: certv1.KubeletServingSignerName},
		{Verb: "create", Group: certv1.GroupName, Resource: "certificatesigningrequests"},
		{Verb: "patch", Resource: "nodes", Subresource: "status"},
		{Verb: "list", Resource: "services", Namespace: "default"},
	} {
		if r.may(action) {
			r.t.Errorf("the service account may %+v", action)
		}
	}
}

func (r *approverRig) may(action authorizationv1.ResourceAttributes) bool {
	reviews := kubernetes.NewForConfigOrDie(r.as(approverUser)).AuthorizationV1().SelfSubjectAccessReviews()
	review := &authorizationv1.SelfSubjectAccessReview{Spec: authorizationv1.SelfSubjectAccessReviewSpec{ResourceAttributes: &action}}
	return testpki.Must(reviews.Create(r.t.Context(), review, metav1.CreateOptions{})).Status.Allowed
}

func (r *approverRig) testTwoReplicas() {
	const fleet = 40
	first, second := r.launchReady(), r.launchReady()
	var requests []string
	for i := range fleet {
		node, ip := fmt.Sprint("fleet-", i), fmt.Sprint("127.1.0.", i+1)
		r.SetAddresses(node, node, ip)
		requests = append(requests, r.ask(node, node, ip))
	}
	for _, name := range requests {
		r.wantIssued(name)
	}
	controlplane.Await(r.t, "each approval to be counted once", func() bool { return first.approvals()+second.approvals() == fleet })
	if log := first.Log() + second.Log(); strings.Contains(log, "WARN") {
		r.t.Errorf("the replicas complain:\n%s", log)
	}

	const ping = "get "
	calls := slices.DeleteFunc(r.Calls(approverUser), func(call string) bool { return call == ping })
	reads := slices.DeleteFunc(slices.Clone(calls), func(call string) bool { return call == "update certificatesigningrequests" })
	slices.Sort(reads)
	var want []string
	for _, verb := range []string{"list ", "watch "} {
		for _, resource := range []string{"certificatesigningrequests", "nodes", "services"} {
			want = append(want, verb+resource, verb+resource)
		}
	}
	if writes := len(calls) - len(reads); !slices.Equal(reads, want) || writes < fleet || writes > 2*fleet {
		r.t.Errorf("%d writes for %d requests, and the reads %q; want a list and a watch of each kind from each replica", writes, fleet, reads)
	}

	if code := first.Terminate(); code != 0 {
		r.t.Errorf("exit code %d after SIGTERM", code)
	}
	r.wantIssued(r.ask("fleet-0", "fleet-0"))
}

func (r *approverRig) testVerdicts() {
	replica := r.launchReady("--allow-dns", `{node}(\.nodes\.test)?`, "--allow-dns", "kubernetes.*", "--reserve", "127.2.0.9")
	r.SetAddresses("owner", "owner", "owner.nodes.test", "127.2.0.1", "fd00::1")
	own := r.ask("owner", "owner", "owner.nodes.test", "127.2.0.1", "fd00::1")
	r.wantIssued(own)
	if got := r.request(own); got.Labels["node"] != "owner" || !slices.ContainsFunc(got.ManagedFields,
		func(entry metav1.ManagedFieldsEntry) bool { return entry.Subresource == "" }) {
		r.t.Errorf("the verdict cost the request some of its metadata: %+v", got.ObjectMeta)
	}

	for name, reason := range map[string]string{
		"owner": "NameNotAllowed", "greedy2": "NameNotAllowed", "127.200.0.1": "NameNotAllowed", "*.nodes.test": "InvalidName",
		"kubernetes.default.svc": "ReservedName", controlplane.ServiceIP: "ReservedName", "127.2.0.9": "ReservedName",
	} {
		r.SetAddresses("greedy", "greedy", name)
		r.wantVerdict(r.ask("greedy", "greedy", name), "Denied "+reason)
	}
	// NodeRestriction stops a node from asking for another's subject, but no other user.
	r.wantVerdict(testpki.Must(r.file(r.t.Context(), r.AdminConfig, "owner", "owner")), "Denied WrongRequester")

	heir := r.ask("heir", "127.2.0.1")
	r.wantLeftPending(replica, heir, "NodeNotFound")
	r.SetAddresses("heir", "heir")
	r.wantLeftPending(replica, heir, "NameNotInStatus")
	r.SetAddresses("heir", "127.2.0.1")
	r.wantLeftPending(replica, heir, "NameInUse")
	check(r.t, r.Admin.CoreV1().Nodes().Delete(r.t.Context(), "owner", metav1.DeleteOptions{}))
	r.wantIssued(heir)
}

func (r *approverRig) testAgents() {
	r.Kubectl("apply", "--kustomize", "../deploy/bootstrap")
	r.launchReady()
	bootstrap := r.BootstrapKubeconfig()
	for i, keyType := range []string{"p256", "rsa2048", "ed25519"} {
		node, addr := "agent-"+keyType, controlplane.FreeAddr()
		controlplane.StartProcess(r.t, exec.Command(binary, "agent", "--node-name", node, "--key-type", keyType,
			"--cert-dir", r.t.TempDir(), "--bootstrap-kubeconfig", bootstrap, "--serve", addr))
		for _, ip := range []string{fmt.Sprint("127.4.1.", i+1), fmt.Sprint("127.4.2.", i+1)} {
			r.SetAddresses(node, node, ip)
			controlplane.Await(r.t, node+" to serve as "+ip, func() bool { return served(addr, ip, r.CA.Pool()) != nil })
		}
	}
}

// The kubelet makes its serving requests with client-go's manager.
func (r *approverRig) testKubeletManager() {
	r.launchReady()
	r.SetAddresses("kubelet", "kubelet", "127.3.0.1")
	dir := r.t.TempDir()
	manager := testpki.Must(certificate.NewManager(&certificate.Config{
		ClientsetFn: func(*tls.Certificate) (kubernetes.Interface, error) {
			return kubernetes.NewForConfig(r.asNode("kubelet"))
		},
		Template: &x509.CertificateRequest{
			Subject:  pkix.Name{CommonName: "system:node:kubelet", Organization: []string{"system:nodes"}},
			DNSNames: []string{"kubelet"}, IPAddresses: []net.IP{net.ParseIP("127.3.0.1")},
		},
		SignerName: certv1.KubeletServingSignerName, GetUsages: certificate.DefaultKubeletServingGetUsages,
		CertificateStore: testpki.Must(certificate.NewFileStore("kubelet-server", dir, dir, "", "")),
	}))
	manager.Start()
	defer manager.Stop()
	controlplane.Await(r.t, "a serving certificate", func() bool { return manager.Current() != nil })
}

func (r *approverRig) testWithheldVerdicts() {
	r.SetAddresses("cautious", "cautious")
	good, bad := r.ask("cautious", "cautious"), r.ask("cautious", "kubernetes")
	dry := r.launchReady("--dry-run")
	r.wantLeftPending(dry, good, "would approve")
	r.wantLeftPending(dry, bad, "would deny")
	lenient := r.launchReady("--never-deny")
	r.wantIssued(good)
	r.wantLeftPending(lenient, bad, "would deny")
}

func (r *approverRig) testMissingRoles() {
	r.Kubectl("--namespace", "default", "delete", "rolebinding", "certrotor:approver")
	controlplane.Await(r.t, "the role to be gone", func() bool {
		return !r.may(authorizationv1.ResourceAttributes{Verb: "list", Resource: "services", Namespace: "default", Name: "kubernetes"})
	})
	r.SetAddresses("patient", "patient")
	request, replica := r.ask("patient", "patient"), r.launch()
	controlplane.Await(r.t, "advice", func() bool { return strings.Contains(replica.get("/readyz"), "deploy/approver/rbac.yaml") })
	if alive, got := replica.get(r.pod.Containers[0].LivenessProbe.HTTPGet.Path), r.conditions(request); alive != "ok\n" || got != "" {
		r.t.Errorf("without the Service IP, the liveness probe gets %q and the request is %q", alive, got)
	}
	r.Kubectl("apply", "--kustomize", "../deploy/approver")
	r.wantIssued(request)
}

func (r *approverRig) testOutage() {
	replica := r.launchReady()
	request := r.ask("late", "late")
	r.wantLeftPending(replica, request, "NodeNotFound")
	restart := r.StopAPIServer()
	controlplane.Await(r.t, "the approver to notice", func() bool { return replica.metric("certrotor_approver_ready") == 0 })
	restart()
	r.SetAddresses("late", "late")
	r.wantVerdict(request, "Approved NodeOwnsNames")
}
