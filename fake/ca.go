package fake

import (
	"cmp"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"net"
	"slices"
	"time"

	certv1 "k8s.io/api/certificates/v1"

	"github.com/certrotor/certrotor/internal/kube/csrobject"
	"github.com/certrotor/certrotor/internal/pemfile"
)

// authorities are the CA that signs, and those whose clients are accepted, oldest first.
type authorities struct {
	signing  *authority
	accepted []*authority
}

type authority struct {
	root, intermediate, apiServer *tls.Certificate
}

func newAuthority() *authority {
	template := func(name string) *x509.Certificate {
		return &x509.Certificate{Subject: pkix.Name{CommonName: name}, IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign}
	}
	root := newPair(template("fake-ca"), nil)
	return &authority{root, newPair(template("fake-intermediate"), root), newPair(&x509.Certificate{
		DNSNames: []string{"localhost", pipeHost}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1), net.IPv6loopback},
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}, root)}
}

// Roots returns a pool with the CAs that the Cluster accepts.
func (c *Cluster) Roots() *x509.CertPool {
	pool := x509.NewCertPool()
	for _, ca := range c.cas.Load().accepted {
		pool.AddCert(ca.root.Leaf)
	}
	return pool
}

// CABundle returns the CAs that the Cluster accepts, as PEM.
func (c *Cluster) CABundle() (bundle []byte) {
	for _, ca := range c.cas.Load().accepted {
		bundle = append(bundle, pemfile.EncodeCertificates(ca.root.Leaf.Raw)...)
	}
	return bundle
}

// AddCA starts a rollover. It accepts a new CA with the old one's name, and returns it as PEM.
func (c *Cluster) AddCA() []byte {
	added := newAuthority()
	c.changeCAs(func(cas *authorities) { cas.accepted = append(slices.Clone(cas.accepted), added) })
	return pemfile.EncodeCertificates(added.root.Leaf.Raw)
}

// SwitchCA moves the signer and each Server's own certificate to the CA that was added last.
func (c *Cluster) SwitchCA() {
	c.changeCAs(func(cas *authorities) { cas.signing = cas.accepted[len(cas.accepted)-1] })
}

// RetireCAs stops accepting all CAs but the signer's.
func (c *Cluster) RetireCAs() {
	c.changeCAs(func(cas *authorities) { cas.accepted = []*authority{cas.signing} })
}

func (c *Cluster) changeCAs(change func(*authorities)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	cas := *c.cas.Load()
	change(&cas)
	c.cas.Store(&cas)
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
