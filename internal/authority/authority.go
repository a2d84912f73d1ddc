// Package authority makes CAs, and signs with them.
package authority

import (
	"crypto"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"time"

	"github.com/certrotor/certrotor/internal/pemfile"
)

// backdate allows for a peer whose clock is behind, as Kubernetes' signers do.
const backdate = 5 * time.Minute

// A CA is a certificate with its key.
type CA struct {
	Cert *x509.Certificate
	Key  crypto.Signer
}

// New returns a root.
func New(name string, key crypto.Signer, lifetime time.Duration) (CA, error) {
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: name}, IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageDigitalSignature,
		NotAfter: time.Now().Add(lifetime),
	}
	cert, err := CA{template, key}.Sign(template, key.Public(), lifetime)
	return CA{cert, key}, err
}

// Load returns the certificate in certFile that fits the key in keyFile.
func Load(certFile, keyFile string) (CA, error) {
	pair, err := pemfile.LoadPair(certFile, keyFile)
	if err != nil {
		return CA{}, err
	}
	ca, err := FromPair(pair)
	if err != nil {
		return CA{}, fmt.Errorf("%s: %w", certFile, err)
	}
	return ca, nil
}

// FromPair refuses a certificate that may not sign others.
func FromPair(pair *tls.Certificate) (CA, error) {
	if !pair.Leaf.IsCA || pair.Leaf.KeyUsage != 0 && pair.Leaf.KeyUsage&x509.KeyUsageCertSign == 0 {
		return CA{}, errors.New("it is not a CA that may sign certificates")
	}
	return CA{pair.Leaf, pair.PrivateKey.(crypto.Signer)}, nil
}

// Sign sets the template's dates. The certificate ends with the CA at the latest.
func (ca CA) Sign(template *x509.Certificate, public crypto.PublicKey, lifetime time.Duration) (*x509.Certificate, error) {
	now := time.Now()
	if !now.Before(ca.Cert.NotAfter) {
		return nil, errors.New("the CA has expired")
	}
	template.NotBefore, template.NotAfter = now.Add(-backdate), now.Add(min(lifetime, ca.Cert.NotAfter.Sub(now)))
	der, err := x509.CreateCertificate(rand.Reader, template, ca.Cert, public, ca.Key)
	if err != nil {
		return nil, err
	}
	return x509.ParseCertificate(der)
}

// CrossSign returns other's name and key, signed by ca. With it in a chain, whoever trusts only ca accepts what other signs.
func (ca CA) CrossSign(other *x509.Certificate) (*x509.Certificate, error) {
	return ca.Sign(&x509.Certificate{
		RawSubject: other.RawSubject, SubjectKeyId: other.SubjectKeyId, IsCA: true, BasicConstraintsValid: true, KeyUsage: other.KeyUsage,
		AuthorityKeyId: ca.Cert.SubjectKeyId, // Go leaves this out where the two have one name.
	}, other.PublicKey, time.Until(other.NotAfter))
}

// SignClient returns a certificate for client authentication.
func (ca CA) SignClient(subject pkix.Name, public crypto.PublicKey, lifetime time.Duration) (*x509.Certificate, error) {
	return ca.Sign(&x509.Certificate{
		Subject: subject, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	}, public, lifetime)
}

// Signed reports whether ca's key has signed cert.
func (ca CA) Signed(cert *x509.Certificate) bool { return cert.CheckSignatureFrom(ca.Cert) == nil }
