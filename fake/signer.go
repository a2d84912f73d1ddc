package fake

import (
	"cmp"
	"crypto/rand"
	"crypto/x509"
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
	ca := c.cas.Load().signing
	issuer := ca.root
	if c.config.Intermediate {
		issuer, chain = ca.intermediate, ca.intermediate.Certificate
	}
	der, err := x509.CreateCertificate(rand.Reader, leaf, issuer.Leaf, leaf.PublicKey, issuer.PrivateKey)
	return append([][]byte{der}, chain...), err
}
