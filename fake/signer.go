package fake

import (
	"cmp"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"time"

	certv1 "k8s.io/api/certificates/v1"

	"github.com/certrotor/certrotor/internal/kube/csrobject"
	"github.com/certrotor/certrotor/internal/pemfile"
)

// sign answers request if it is approved and has no answer yet. It needs the lock.
func (c *Cluster) sign(request *certv1.CertificateSigningRequest) {
	if c.config.SignerDown || len(request.Status.Certificate) > 0 ||
		csrobject.Condition(request, certv1.CertificateApproved) == nil || csrobject.Condition(request, certv1.CertificateFailed) != nil {
		return
	}
	chain, err := c.issue(request.Spec)
	if err != nil {
		_ = c.addCondition(request, certv1.CertificateFailed, "SignerValidationFailure", err.Error())
		return
	}
	request.Status.Certificate = pemfile.EncodeCertificates(chain...)
	c.requests.put(request)
}

func (c *Cluster) issue(spec certv1.CertificateSigningRequestSpec) (chain [][]byte, err error) {
	request, err := csrobject.Parse(spec.Request)
	if err == nil {
		err = validateForSigner(spec, request)
	}
	if err != nil {
		return nil, err
	}
	lifetime := cmp.Or(c.config.Lifetime, 365*24*time.Hour)
	if spec.ExpirationSeconds != nil {
		lifetime = min(lifetime, time.Duration(*spec.ExpirationSeconds)*time.Second)
	}
	leaf := &x509.Certificate{
		Subject: request.Subject, PublicKey: request.PublicKey, BasicConstraintsValid: true,
		DNSNames: request.DNSNames, IPAddresses: request.IPAddresses, URIs: request.URIs, EmailAddresses: request.EmailAddresses,
		NotBefore: c.now().Add(-c.config.Backdate), NotAfter: c.now().Add(lifetime),
	}
	leaf.KeyUsage, leaf.ExtKeyUsage, _ = csrobject.Usages(spec.Usages)
	if c.config.Edit != nil {
		c.config.Edit(leaf)
	}
	issuer := c.ca.root
	if c.config.Intermediate {
		issuer, chain = c.ca.intermediate, c.ca.intermediate.Certificate
	}
	der, err := x509.CreateCertificate(rand.Reader, leaf, issuer.Leaf, leaf.PublicKey, issuer.PrivateKey)
	return append([][]byte{der}, chain...), err
}

type authority struct {
	root, intermediate *tls.Certificate
}

func newAuthority() *authority {
	template := func(name string) *x509.Certificate {
		return &x509.Certificate{Subject: pkix.Name{CommonName: name}, IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign}
	}
	root := newPair(template("fake-ca"), nil)
	return &authority{root, newPair(template("fake-intermediate"), root)}
}

// newPair makes one of the Cluster's own certificates, valid at any time that a
// test may set. A nil issuer means self-signed.
func newPair(template *x509.Certificate, issuer *tls.Certificate) *tls.Certificate {
	template.NotBefore, template.NotAfter = time.Unix(0, 0), time.Date(2200, 1, 1, 0, 0, 0, 0, time.UTC)
	key := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	if issuer == nil {
		issuer = &tls.Certificate{Leaf: template, PrivateKey: key}
	}
	der := must(x509.CreateCertificate(rand.Reader, template, issuer.Leaf, key.Public(), issuer.PrivateKey))
	return pemfile.NewPair([]*x509.Certificate{must(x509.ParseCertificate(der))}, key)
}

// must is for steps whose input is fixed in this package.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
