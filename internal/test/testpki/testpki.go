// Package testpki makes certificates for tests. It panics where only a broken test could fail.
package testpki

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"net"
	"time"

	"github.com/certrotor/certrotor/internal/pemfile"
)

// A Pair is a certificate and its key, parsed and as PEM.
type Pair struct {
	TLS       *tls.Certificate
	Cert, Key []byte
}

// An Edit changes a certificate before it is signed.
type Edit func(*x509.Certificate)

// Valid sets the validity, relative to now.
func Valid(from, to time.Duration) Edit {
	return func(c *x509.Certificate) { c.NotBefore, c.NotAfter = time.Now().Add(from), time.Now().Add(to) }
}

// NewCA returns a self-signed CA.
func NewCA(name string, edits ...Edit) Pair { return issue(nil, caTemplate(name), edits) }

// Intermediate returns a CA that ca signed.
func (ca Pair) Intermediate(name string, edits ...Edit) Pair {
	return issue(ca.TLS, caTemplate(name), edits)
}

// Leaf returns a certificate for serving and calling on loopback, valid for a day.
func (ca Pair) Leaf(edits ...Edit) Pair {
	return issue(ca.TLS, &x509.Certificate{
		Subject: pkix.Name{CommonName: "leaf"}, DNSNames: []string{"localhost"}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}, edits)
}

// Pool returns a pool that trusts ca alone.
func (ca Pair) Pool() *x509.CertPool {
	pool := x509.NewCertPool()
	pool.AddCert(ca.TLS.Leaf)
	return pool
}

// NewKey returns a P-256 key.
func NewKey() crypto.Signer { return Must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader)) }

// Must returns value, or panics.
func Must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func caTemplate(name string) *x509.Certificate {
	return &x509.Certificate{Subject: pkix.Name{CommonName: name}, IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign}
}

func issue(parent *tls.Certificate, template *x509.Certificate, edits []Edit) Pair {
	Valid(-time.Minute, 24*time.Hour)(template)
	for _, edit := range edits {
		edit(template)
	}
	key := NewKey()
	if parent == nil {
		parent = &tls.Certificate{Leaf: template, PrivateKey: key}
	}
	der := Must(x509.CreateCertificate(rand.Reader, template, parent.Leaf, key.Public(), parent.PrivateKey))
	return Pair{
		TLS:  pemfile.NewPair([]*x509.Certificate{Must(x509.ParseCertificate(der))}, key),
		Cert: pemfile.EncodeCertificates(der), Key: Must(pemfile.EncodeKey(key)),
	}
}
