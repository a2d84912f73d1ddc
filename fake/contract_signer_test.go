package fake_test

import (
	"context"
	"crypto/x509"
	"crypto/x509/pkix"
	"net"
	"slices"
	"testing"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/kube/csrobject"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/names"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
)

func (p party) get(t *testing.T, name string) *object {
	return testpki.Must(p.Get(t.Context(), name, metav1.GetOptions{}))
}

func aMinute(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	return ctx
}

func (p party) sign(t *testing.T) {
	template := csr.Template{Subject: nodeSubject(), DNSNames: []string{"*.a.test"}, IPAddresses: []net.IP{net.IPv6loopback}}
	for _, test := range []struct {
		key         csr.KeyType
		asked, want time.Duration
	}{{csr.P256, 0, 2 * time.Hour}, {csr.RSA2048, time.Hour, time.Hour}, {csr.Ed25519, 48 * time.Hour, 2 * time.Hour}} {
		spec := csr.Spec{SignerName: certv1.KubeletServingSignerName, Lifetime: test.asked}
		key := testpki.Must(test.key.Generate())
		request := testpki.Must(csr.New(key, spec, template))
		pair := testpki.Must(request.Obtain(aMinute(t), p, func(stage csr.Stage) {
			if stage == csr.AwaitingApproval {
				testpki.Must(p.decide(t, p.get(t, request.Name()), certv1.CertificateApproved))
			}
		}))
		leaf := pair.Leaf
		if _, err := leaf.Verify(x509.VerifyOptions{Roots: p.roots, DNSName: "::1"}); err != nil || len(pair.Certificate) != 1 {
			t.Errorf("%s: a chain of %d: %v", test.key, len(pair.Certificate), err)
		}
		keyUsage, purposes, _ := csrobject.Usages(spec.UsagesFor(key.Public()))
		if !slices.Equal(names.Of(leaf), template.Names()) || leaf.KeyUsage != keyUsage || !slices.Equal(leaf.ExtKeyUsage, purposes) {
			t.Errorf("%s: %s for %b and %v", test.key, names.Of(leaf), leaf.KeyUsage, leaf.ExtKeyUsage)
		}
		if time.Since(leaf.NotBefore).Round(time.Minute) != 5*time.Minute || time.Until(leaf.NotAfter).Round(time.Minute) != test.want {
			t.Errorf("%s: from %v to %v", test.key, leaf.NotBefore, leaf.NotAfter)
		}
		if again := testpki.Must(testpki.Must(csr.New(key, spec, template)).Obtain(aMinute(t), p, nil)); !again.Leaf.Equal(leaf) {
			t.Errorf("%s: the request was not found again", test.key)
		}
	}
}

func (p party) fail(t *testing.T) {
	asking := func(template x509.CertificateRequest) func(*object) {
		return func(r *object) { r.Spec.Request = encode(template) }
	}
	for name, edit := range map[string]func(*object){
		"no host":     asking(x509.CertificateRequest{Subject: nodeSubject()}),
		"an email":    asking(x509.CertificateRequest{Subject: nodeSubject(), DNSNames: []string{"a.test"}, EmailAddresses: []string{"a@a.test"}}),
		"not a node":  asking(x509.CertificateRequest{Subject: pkix.Name{CommonName: "a"}, DNSNames: []string{"a.test"}}),
		"client auth": func(r *object) { r.Spec.Usages = append(r.Spec.Usages, certv1.UsageClientAuth) },
	} {
		request := draft()
		edit(request)
		testpki.Must(p.decide(t, p.file(t, request), certv1.CertificateApproved))
		testrun.Await(t, "a failure for "+name, func() bool {
			request = p.get(t, request.Name)
			return csrobject.Condition(request, certv1.CertificateFailed) != nil
		})
		if csrobject.Condition(request, certv1.CertificateApproved) == nil || request.Status.Certificate != nil {
			t.Errorf("%s: the status is %v", name, request.Status)
		}
	}
}

// identities goes from a bootstrap token to a node, with the lean client.
func (p party) identities(t *testing.T) {
	connect := func(config *rest.Config) *kube.Conn { return testpki.Must(kube.Connect(config)) }
	config := rest.CopyConfig(p.bootstrap)
	pair := testpki.Must(newRequest().Obtain(aMinute(t), kube.CSRs().On(connect(config), ""), nil))

	config.BearerToken = ""
	wantReason(t, "no credentials", listRequests(t, connect(config)), metav1.StatusReasonForbidden)
	stranger := testpki.NewCA("stranger").Leaf()
	config.BearerToken, config.CertData, config.KeyData = "unknown", stranger.Cert, stranger.Key
	wantReason(t, "unknown credentials", listRequests(t, connect(config)), metav1.StatusReasonUnauthorized)

	// The certificate wins over the token.
	config.BearerToken = p.bootstrap.BearerToken
	config.CertData, config.KeyData = pemfile.EncodeCertificates(pair.Certificate...), testpki.Must(pemfile.EncodeKey(pair.PrivateKey))
	nodes := kube.Nodes().On(connect(config), "")
	p.setAddresses("node-2")
	others := metav1.StatusReasonForbidden
	if p.nodesReadEachOther {
		others = ""
	}
	for name, want := range map[string]metav1.StatusReason{"node-1": metav1.StatusReasonNotFound, "node-2": others} {
		_, err := nodes.Get(t.Context(), name, metav1.GetOptions{})
		wantReason(t, "get "+name, err, want)
	}
	_, err := nodes.List(t.Context(), metav1.ListOptions{})
	wantReason(t, "list all Nodes", err, others)

	own := listwatch.Stream[*corev1.Node, *corev1.NodeList]{API: nodes, FieldSelector: listwatch.ByName("node-1")}
	for node, err := range own.One(aMinute(t)) {
		if wantReason(t, "follow its own Node", err, ""); node != nil {
			return
		}
		p.setAddresses("node-1", "a.test")
	}
	t.Error("its own Node never appeared")
}
