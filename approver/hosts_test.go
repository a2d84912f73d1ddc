package approver_test

import (
	"errors"
	"slices"
	"testing"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	clienttesting "k8s.io/client-go/testing"

	"github.com/certrotor/certrotor/approver"
	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/pin"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

func TestRulesForClientRequests(t *testing.T) {
	own, other, stolen := testpki.NewKey(), testpki.NewKey(), testpki.NewKey()
	for name, test := range map[string]struct {
		node string
		edit func(*hostDraft)
		want string
	}{
		"first boot":           {"pinned", func(*hostDraft) {}, admitted},
		"a renewal":            {"pinned", func(d *hostDraft) { d.asNode("pinned") }, admitted},
		"a clock a little off": {"pinned", func(d *hostDraft) { d.skew = -5 * time.Minute }, admitted},
		"an old proof":         {"pinned", func(d *hostDraft) { d.skew = -301 * time.Second }, "Denied StaleProof"},
		"a future proof":       {"pinned", func(d *hostDraft) { d.skew = 301 * time.Second }, "Denied StaleProof"},
		"another cluster":      {"pinned", func(d *hostDraft) { d.cluster = "other" }, "Denied WrongCluster"},
		"another key":          {"pinned", func(d *hostDraft) { d.hostKey = other }, "Waiting HostKeyMismatch"},
		"a stolen certificate": {"pinned", func(d *hostDraft) { d.hostKey = nil; d.asNode("pinned") }, "Denied ProofMissing"},
		"a DNS name":           {"pinned", func(d *hostDraft) { d.DNSNames = []string{"pinned"} }, "Denied InvalidName"},
		"another group":        {"pinned", func(d *hostDraft) { d.Subject.Organization = []string{"system:masters"} }, "Denied WrongSubject"},
		"no node":              {"pinned", func(d *hostDraft) { d.Subject.CommonName = "admin" }, "Denied WrongSubject"},
		"a name with a shell":  {"a; reboot", func(*hostDraft) {}, "Denied WrongSubject"},
		"server auth":          {"pinned", func(d *hostDraft) { d.object.Spec.Usages[1] = certv1.UsageServerAuth }, "Denied WrongUsages"},
		"ten years":            {"pinned", func(d *hostDraft) { d.object.Spec.ExpirationSeconds = new(int32(3e8)) }, "Denied WrongLifetime"},

		"no pin":                {"new", func(*hostDraft) {}, "Waiting HostNotPinned"},
		"no pin and no proof":   {"new", func(d *hostDraft) { d.hostKey = nil; d.withToken() }, "Waiting ProofMissing"},
		"a later format":        {"future", func(*hostDraft) {}, "Waiting PinUnreadable"},
		"a revoked key":         {"plain-revoked", func(d *hostDraft) { d.hostKey = stolen }, "Denied HostRevoked"},
		"it, for another name":  {"new", func(d *hostDraft) { d.hostKey = stolen }, "Denied HostRevoked"},
		"a revoked name":        {"plain-revoked", func(d *hostDraft) { d.hostKey = other }, "Waiting HostRevoked"},
		"a revoked kubelet":     {"plain-revoked", func(d *hostDraft) { d.hostKey = nil; d.withToken() }, "Denied HostRevoked"},
		"a kubelet's token":     {"plain-1", func(d *hostDraft) { d.hostKey = nil; d.withToken() }, "Approved PlainKubelet"},
		"a kubelet's renewal":   {"plain-1", func(d *hostDraft) { d.hostKey = nil; d.asNode("plain-1") }, "Approved PlainKubelet"},
		"another kubelet":       {"plain-1", func(d *hostDraft) { d.hostKey = nil; d.asNode("plain-2") }, "Waiting ProofMissing"},
		"the shared credential": {"plain-1", func(d *hostDraft) { d.hostKey = nil }, "Waiting ProofMissing"},
		"part of a name":        {"no-plain-1", func(d *hostDraft) { d.hostKey = nil; d.withToken() }, "Waiting ProofMissing"},
		"a kubelet with a pin":  {"plain-pinned", func(d *hostDraft) { d.hostKey = nil; d.withToken() }, "Denied ProofMissing"},
	} {
		t.Run(name, func(t *testing.T) {
			inScene(t, func(plain *scene) {
				s := plain.withHosts()
				s.config.Hosts.PlainKubelets = `plain-\w+`
				s.pin("pinned", own)
				s.pin("plain-pinned", other)
				s.pin("plain-revoked", stolen)
				s.revoke("plain-revoked", stolen)
				future := pin.New("future", public(own))
				future.Labels[pin.Label] = "v2"
				s.putPin(future)
				s.start()
				d := s.newHostDraft(test.node, own)
				test.edit(d)
				s.wantOutcome(s.file(d), test.want)
			})
		})
	}
}

func TestWhoMayBecomeANodeThatHasNoPin(t *testing.T) {
	const absent, notReady, ready = "absent", "not ready", "ready"
	self := func(d *hostDraft) { d.asNode("node-1") }
	for _, test := range []struct {
		hosts     approver.Hosts
		node      string
		requester func(*hostDraft)
		proof     bool
		want      string
	}{
		{approver.Hosts{}, ready, self, false, "Approved SelfRenewal"},
		{approver.Hosts{}, notReady, self, true, "Approved SelfRenewal"},
		{approver.Hosts{}, absent, self, false, "Waiting ProofMissing"},
		{approver.Hosts{}, ready, (*hostDraft).withToken, false, "Waiting ProofMissing"},
		{approver.Hosts{}, ready, func(d *hostDraft) { d.asNode("node-2") }, false, "Waiting ProofMissing"},
		{approver.Hosts{RequireKeys: true}, ready, self, false, "Waiting ProofMissing"},
		{approver.Hosts{RequireKeys: true}, ready, self, true, "Waiting HostNotPinned"},
		{approver.Hosts{RequireKeys: true, PlainKubelets: ".*"}, ready, self, false, "Approved PlainKubelet"},
		{approver.Hosts{PlainKubelets: ".*"}, notReady, (*hostDraft).withToken, false, "Approved PlainKubelet"},
		{approver.Hosts{PlainKubelets: ".*"}, ready, (*hostDraft).withToken, false, "Waiting NodeExists"},
		{approver.Hosts{PlainKubelets: ".*", FirstUse: true}, absent, (*hostDraft).withToken, false, "Approved PlainKubelet"},
		{approver.Hosts{PlainKubelets: ".*", FirstUse: true}, notReady, (*hostDraft).withToken, false, "Waiting NodeExists"},
		{approver.Hosts{PlainKubelets: ".*", FirstUse: true}, notReady, (*hostDraft).withToken, true, "Waiting HostNotPinned"},
	} {
		inScene(t, func(plain *scene) {
			s := plain.withHosts()
			h := s.config.Hosts
			h.RequireKeys, h.PlainKubelets, h.FirstUse = test.hosts.RequireKeys, test.hosts.PlainKubelets, test.hosts.FirstUse
			if status, exists := map[string]corev1.ConditionStatus{notReady: "Unknown", ready: "True"}[test.node]; exists {
				s.SetNode(&corev1.Node{
					ObjectMeta: metav1.ObjectMeta{Name: "node-1"},
					Status:     corev1.NodeStatus{Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: status}}},
				})
			}
			s.start()
			d := s.newHostDraft("node-1", nil)
			if test.requester(d); test.proof {
				d.hostKey = testpki.NewKey()
			}
			s.wantOutcome(s.file(d), test.want)
		})
	}
}

func TestOnlyNewCertificatesAreListedForAReusedName(t *testing.T) {
	inScene(t, func(plain *scene) {
		s, key, ctx := plain.withHosts(), testpki.NewKey(), t.Context()
		s.Configure(fake.Config{})
		s.pin("node-1", key)
		s.pin("node-2", key)
		freed := pin.Revocation{Earlier: new(pin.EarlierHosts), Free: true}.Encode()
		secret := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: pin.RevocationsName}, Data: map[string][]byte{"node-1": freed}}
		testpki.Must(s.core.CoreV1().Secrets(pin.Namespace).Create(ctx, secret, metav1.CreateOptions{}))
		s.start()
		early := s.enrol("node-1", key)
		s.wantOutcome(early, "Waiting HostRevoked")

		roles := s.core.RbacV1().Roles(pin.Namespace)
		s.config.Hosts = new(*s.config.Hosts)
		s.config.Hosts.Roles = roles
		s.start()
		s.want(early, admitted)
		s.wantLog("certrotor hosts enforce", 1)
		// This is what the next revocation does while the approver still has the certificate in mind.
		s.must(s.Delete(early))
		testpki.Must(roles.Create(ctx, &rbacv1.Role{ObjectMeta: metav1.ObjectMeta{Name: pin.SuccessorsName}}, metav1.CreateOptions{}))
		pass(time.Minute)
		s.want(s.enrol("node-2", key), admitted)
		if rules := testpki.Must(roles.Get(ctx, pin.SuccessorsName, metav1.GetOptions{})).Rules; len(rules) > 0 {
			t.Fatalf("the Role has %v", rules)
		}
		var ids []string
		for range 6 {
			pass(time.Second)
			name := s.enrol("node-1", key)
			s.want(name, admitted)
			issued, _ := pin.Issued(testpki.Must(s.CSRs().Get(ctx, name, metav1.GetOptions{})))
			ids = append(ids, issued.ID)
		}
		if rules := testpki.Must(roles.Get(ctx, pin.SuccessorsName, metav1.GetOptions{})).Rules; len(rules) != 1 || !slices.Equal(rules[0].ResourceNames, ids[2:]) {
			t.Errorf("the Role has %v, want the last four of %v", rules, ids)
		}
	})
}

func TestACopiedProofIsWorthNothing(t *testing.T) {
	inScene(t, func(plain *scene) {
		s, key := plain.withHosts(), testpki.NewKey()
		s.pin("node-1", key)
		s.start()
		s.want(s.enrol("node-1", key), admitted)
		original := s.Requests()[0]
		refile := func(name string) string {
			copied := &certv1.CertificateSigningRequest{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: original.Spec}
			return testpki.Must(s.CSRs().Create(t.Context(), copied, metav1.CreateOptions{})).Name
		}
		s.want(refile("copy"), "Denied BadProof")
		pass(time.Hour)
		s.must(s.Delete(original.Name))
		s.want(refile(original.Name), "Denied StaleProof")
	})
}

func TestAHostWaitsForItsPinHoweverLateThatOrTheApproverIs(t *testing.T) {
	inScene(t, func(plain *scene) {
		s, key := plain.withHosts(), testpki.NewKey()
		name := s.enrol("node-1", key)
		pass(time.Hour)
		a := s.start()
		s.wantLog("certrotor hosts add node-1 "+fingerprint(key)+`"`, 1)
		s.pin("node-1", testpki.NewKey())
		s.wantLog("certrotor hosts add node-1 "+fingerprint(key)+" --replace", 1)
		s.core.ClearActions()
		lists := s.count("list")
		s.pin("node-1", key)
		s.want(name, admitted)
		if status := a.Status(); status.Pins != 1 || status.ClientApprovals["HostKeyPinned"] != 1 || status.Approvals != 0 {
			t.Errorf("the status is %+v", status)
		}
		if s.count("list") != lists || len(s.core.Actions()) != 1 {
			t.Errorf("the verdict cost a read: %v", s.core.Actions())
		}
		s.must(s.core.CoreV1().ConfigMaps(pin.Namespace).Delete(t.Context(), "node-1", metav1.DeleteOptions{}))
		pass(0)
		s.wantOutcome(s.enrol("node-1", key), "Waiting HostNotPinned")
	})
}

func TestARevokedHostGetsNoServingCertificate(t *testing.T) {
	inScene(t, func(plain *scene) {
		s := plain.withHosts()
		s.SetAddresses("node-1", "node-1")
		s.start()
		s.want(s.ask("node-1", "node-1"), approved)
		waiting := s.ask("node-1", "10.0.0.1")
		s.revoke("node-1", testpki.NewKey())
		s.want(waiting, "Denied HostRevoked")
		s.want(s.ask("node-1", "node-1"), "Denied HostRevoked")
	})
}

func TestNothingIsJudgedUntilPinsRevocationsAndTheClusterAreKnown(t *testing.T) {
	for _, resource := range []string{"configmaps", "secrets", "namespaces"} {
		inScene(t, func(plain *scene) {
			s, key, until := plain.withHosts(), testpki.NewKey(), time.Now().Add(time.Minute)
			s.pin("node-1", key)
			s.core.PrependReactor("*", resource, func(clienttesting.Action) (bool, runtime.Object, error) {
				return time.Now().Before(until), nil, errors.New("connection refused")
			})
			a, name := s.start(), s.enrol("node-1", key)
			pass(50 * time.Second)
			s.want(name, pending)
			if a.Status().Err == nil {
				t.Errorf("ready without %s", resource)
			}
			pass(time.Minute)
			s.want(name, admitted)
		})
	}
}

func TestFirstUse(t *testing.T) {
	inScene(t, func(plain *scene) {
		s := plain.withHosts()
		s.config.Hosts.FirstUse = true
		s.SetAddresses("old")
		first, rival, old := testpki.NewKey(), testpki.NewKey(), testpki.NewKey()
		race := map[string]string{fingerprint(first): s.enrol("new", first), fingerprint(rival): s.enrol("new", rival)}
		a, b := s.start(), s.start()
		for key, name := range race {
			if slices.Equal(s.pinOf("new").Fingerprints, []string{key}) {
				s.wantOutcome(name, admitted)
			} else {
				s.wantOutcome(name, "Waiting HostKeyMismatch")
			}
		}

		s.wantOutcome(s.enrol("old", testpki.NewKey()), "Waiting HostNotPinned")
		moving := s.newHostDraft("old", old)
		moving.asNode("old")
		s.want(s.file(moving), admitted)
		s.wantOutcome(s.enrol("clone", old), "Waiting HostKeyInUse")
		if got := a.Status().FirstUses + b.Status().FirstUses; got != 2 || s.pinOf("clone").Fingerprints != nil {
			t.Errorf("%d first uses, want 2, and the clone has %+v", got, s.pinOf("clone"))
		}
	})
}

func TestADryRunPinsNothing(t *testing.T) {
	inScene(t, func(plain *scene) {
		s := plain.withHosts()
		s.config.Hosts.FirstUse, s.config.DryRun = true, true
		s.start()
		name := s.enrol("new", testpki.NewKey())
		pass(time.Minute)
		s.wantLog("would pin and approve", 1)
		if len(s.allConditions(name)) > 0 || s.pinOf("new").Fingerprints != nil {
			t.Error("a dry run wrote")
		}
	})
}

func TestAPinRecordsTheLatestExpiry(t *testing.T) {
	inScene(t, func(plain *scene) {
		s, key := plain.withHosts(), testpki.NewKey()
		s.pin("node-1", key)
		s.start()
		for _, step := range [][2]time.Duration{{time.Hour, time.Hour}, {3 * time.Hour, 3 * time.Hour}, {2 * time.Hour, 3 * time.Hour}} {
			s.Configure(fake.Config{Lifetime: step[0]})
			s.enrol("node-1", key)
			if got := time.Until(s.pinOf("node-1").CertificateExpires); got != step[1] {
				t.Errorf("after a certificate for %v the pin says %v", step[0], got)
			}
		}
	})
}

func TestAnApprovalByKubeControllerManagerIsWarnedOfOnce(t *testing.T) {
	inScene(t, func(plain *scene) {
		s := plain.withHosts()
		s.Configure(fake.Config{})
		s.start()
		pass(time.Second)
		for i, reason := range []string{"KubectlApprove", "AutoApproved", "AutoApproved"} {
			request := testpki.Must(s.CSRs().Get(t.Context(), s.enrol("node-1", nil), metav1.GetOptions{}))
			request.Status.Conditions = []certv1.CertificateSigningRequestCondition{{Type: certv1.CertificateApproved, Status: "True", Reason: reason}}
			testpki.Must(s.CSRs().UpdateApproval(t.Context(), request.Name, request, metav1.UpdateOptions{}))
			s.wantLog("can be bypassed", min(i, 1))
		}
	})
}

func TestWithoutHostsClientRequestsAreLeftAlone(t *testing.T) {
	inScene(t, func(plain *scene) {
		s := plain.withHosts()
		s.config.Hosts = nil
		s.start()
		name := s.enrol("node-1", nil)
		pass(time.Minute)
		if all := s.allConditions(name); len(all) > 0 {
			t.Errorf("the request has %+v", all)
		}
	})
}
