package csr_test

import (
	"context"
	"crypto/rand"
	"crypto/x509"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

// A tampered client changes a request on its way to the cluster, or on its way back.
type tampered struct {
	csr.Client
	sent, returned func(*certv1.CertificateSigningRequest)
}

func (c tampered) Create(ctx context.Context, request *certv1.CertificateSigningRequest, options metav1.CreateOptions) (*certv1.CertificateSigningRequest, error) {
	if c.sent != nil {
		c.sent(request)
	}
	created, err := c.Client.Create(ctx, request, options)
	if err == nil && c.returned != nil {
		c.returned(created)
	}
	return created, err
}

func TestSomeoneElsesRequestUnderOurNameIsRefused(t *testing.T) {
	key := testpki.NewKey()
	renamed := func(to string) func(*certv1.CertificateSigningRequest) {
		return func(r *certv1.CertificateSigningRequest) { r.Name = to }
	}
	for name, theirs := range map[string]*csr.Request{
		"key":      requestFor(testpki.NewKey()),
		"names":    testpki.Must(csr.New(key, serving(), hosts("b.test"))),
		"lifetime": testpki.Must(csr.New(key, csr.Spec{SignerName: serving().SignerName, Lifetime: time.Hour}, hosts("a.test"))),
		"signer":   testpki.Must(csr.New(key, csr.Spec{SignerName: "example.com/a", Usages: []certv1.KeyUsage{"server auth"}}, hosts("a.test"))),
		"usages":   testpki.Must(csr.New(key, csr.Spec{SignerName: serving().SignerName, Usages: []certv1.KeyUsage{"any"}}, hosts("a.test"))),
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				cluster, ours := fake.New(fake.Config{Decide: fake.ApproveAll}), requestFor(key)
				_, _, _ = obtainWhile(t, theirs, tampered{Client: cluster.CSRsAs("mallory"), sent: renamed(ours.Name())})
				_, _, err := obtainWhile(t, ours, cluster.CSRs())
				wantOutcome(t, err, csr.Foreign, "made by mallory")
			})
		})
	}
}

func TestEditByAdmissionIsStillOurs(t *testing.T) {
	client := tampered{Client: fake.New(fake.Config{Decide: fake.ApproveAll}).CSRs()}
	client.sent = func(r *certv1.CertificateSigningRequest) { r.Spec.ExpirationSeconds = new(int32(600)) }
	if _, err := requestFor(testpki.NewKey()).Obtain(t.Context(), client, nil); err != nil {
		t.Error(err)
	}
}

func TestAnswers(t *testing.T) {
	key, ca := testpki.NewKey(), testpki.NewCA("ca")
	leaf := pemfile.EncodeCertificates(testpki.Must(x509.CreateCertificate(rand.Reader, new(x509.Certificate), ca.TLS.Leaf, key.Public(), ca.TLS.PrivateKey)))
	for name, test := range map[string]struct {
		condition certv1.RequestConditionType
		answer    []byte
		want      csr.Outcome
	}{
		"with text around":      {certv1.CertificateApproved, slices.Concat([]byte("leaf:\n"), leaf, []byte("CA:\n"), ca.Cert), ""},
		"leaf last":             {certv1.CertificateApproved, slices.Concat(ca.Cert, leaf), ""},
		"not PEM":               {certv1.CertificateApproved, []byte("pending"), csr.BadAnswer},
		"cut short":             {certv1.CertificateApproved, slices.Concat(leaf, ca.Cert[:100]), csr.BadAnswer},
		"with a key of its own": {certv1.CertificateApproved, slices.Concat(ca.Cert, ca.Key), csr.BadAnswer},
		"on a denied request":   {certv1.CertificateDenied, leaf, csr.Denied},
		"without approval":      {"Other", leaf, csr.Deleted},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				cluster, request := fake.New(fake.Config{}), requestFor(key)
				client := tampered{Client: cluster.CSRs(), returned: func(r *certv1.CertificateSigningRequest) {
					r.Status.Certificate, r.Status.Conditions = test.answer, []certv1.CertificateSigningRequestCondition{{Type: test.condition}}
				}}
				pair, _, err := obtainWhile(t, request, client, func() { _ = cluster.Delete(request.Name()) })
				if test.want != "" {
					wantOutcome(t, err, test.want, request.Name())
				} else if err != nil || len(pair.Certificate) != 2 || !pemfile.SameKey(pair.Leaf.PublicKey, key.Public()) {
					t.Errorf("not the leaf and then its chain: %v", err)
				}
			})
		})
	}
}
