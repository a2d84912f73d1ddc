// Package certificate has the API of k8s.io/client-go/util/certificate, over
// certrotor's manager. A program switches by changing that import.
//
// It then resumes its request after a restart, recovers from damaged files and
// bad answers, and keeps a certificate's deadline through restarts.
// docs/migration.md lists every difference.
package certificate

import (
	"cmp"
	"context"
	"crypto"
	"crypto/ecdsa"
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	peer "k8s.io/client-go/util/certificate"

	"github.com/certrotor/certrotor/csr"
)

// These are client-go's own types, so that a store of either package works under the manager of either.
type (
	// A Manager keeps one certificate valid.
	Manager = peer.Manager
	// A ClientsetFunc gets the current certificate, or nil if there is no valid one.
	ClientsetFunc = peer.ClientsetFunc
	// A Store keeps a certificate and its key.
	Store = peer.Store
	// A FileStore is a Store in the kubelet's layout.
	FileStore = peer.FileStore
	// A NoCertKeyError says that a Store is empty.
	NoCertKeyError = peer.NoCertKeyError
	// A Histogram is a metric of many values.
	Histogram = peer.Histogram
	// A Counter is a metric that only rises.
	Counter = peer.Counter
	// A Gauge is a metric of one value.
	Gauge = peer.Gauge
)

// Config describes one certificate.
type Config struct {
	// ClientsetFn is called before each try, and never twice at once. Without it nothing is requested.
	ClientsetFn ClientsetFunc
	// Template gives the subject, the other names and ExtraExtensions.
	Template *x509.CertificateRequest
	// GetTemplate, in place of Template, is called each second after Start. Nothing is requested while it returns nil.
	GetTemplate func() *x509.CertificateRequest
	SignerName  string
	// RequestedCertificateLifetime is at least ten minutes. Nil leaves it to the signer.
	RequestedCertificateLifetime *time.Duration
	// Usages are asked for exactly. Set either them or GetUsages, which is called once, with a key of the kind in use.
	Usages    []certv1.KeyUsage
	GetUsages func(privateKey any) []certv1.KeyUsage
	// CertificateStore keeps the pair. Beside the file of a [FileStore], a pending request is kept too.
	CertificateStore Store
	// The bootstrap pair goes into a store that is empty or has expired, and is replaced at the first chance, also after a restart.
	BootstrapCertificatePEM []byte
	BootstrapKeyPEM         []byte `datapolicy:"security-key"`
	// CertificateRotation gets the age in seconds of each certificate that is replaced.
	CertificateRotation Histogram
	// CertificateRenewFailure counts each failed try.
	CertificateRenewFailure Counter
	// GenerateKey returns an RSA key of at least 2048 bits, or an ECDSA key of at least 256. The default makes P-256 keys.
	GenerateKey func() (crypto.Signer, error)
	// Name is the logger's name, and starts errors. The default is SignerName.
	Name string
	// Ctx, if set, has the logger, and its end is like Stop.
	Ctx *context.Context
}

// The usages of a kubelet's two certificates, for [Config.GetUsages].
var (
	DefaultKubeletServingGetUsages = func(privateKey any) []certv1.KeyUsage { return usagesFor(privateKey, certv1.UsageServerAuth) }
	DefaultKubeletClientGetUsages  = func(privateKey any) []certv1.KeyUsage { return usagesFor(privateKey, certv1.UsageClientAuth) }
)

func usagesFor(privateKey any, purpose certv1.KeyUsage) []certv1.KeyUsage {
	if _, isRSA := privateKey.(*rsa.PrivateKey); isRSA {
		return []certv1.KeyUsage{certv1.UsageDigitalSignature, certv1.UsageKeyEncipherment, purpose}
	}
	return []certv1.KeyUsage{certv1.UsageDigitalSignature, purpose}
}

// A generator is the keys.Provider for [Config.GenerateKey]. One goroutine uses it at a time.
type generator struct {
	generate func() (crypto.Signer, error)
	next     crypto.Signer
}

// peek returns the key that Generate will.
func (g *generator) peek() (key crypto.Signer, err error) {
	g.next, err = g.Generate()
	return g.next, err
}

func (g *generator) Generate() (crypto.Signer, error) {
	if key := g.next; key != nil {
		g.next = nil
		return key, nil
	}
	if g.generate == nil {
		return csr.P256.Generate()
	}
	key, err := g.generate()
	if err := cmp.Or(err, checkStrength(key)); err != nil {
		return nil, err
	}
	return key, nil
}

func checkStrength(key crypto.Signer) error {
	switch key := key.(type) {
	case *rsa.PrivateKey:
		if key != nil && key.N.BitLen() >= 2048 {
			return nil
		}
	case *ecdsa.PrivateKey:
		if key != nil && key.Params().BitSize >= 256 {
			return nil
		}
	}
	return errors.New("GenerateKey must return an RSA key of at least 2048 bits, or an ECDSA key of at least 256")
}

// Encode takes any plain key, so that a pending one is always resumed.
func (*generator) Encode(key crypto.Signer) (*pem.Block, error) {
	der, err := x509.MarshalPKCS8PrivateKey(key)
	return &pem.Block{Type: "PRIVATE KEY", Bytes: der}, err
}

func (*generator) Decode(*pem.Block) (crypto.Signer, error) { return nil, errors.ErrUnsupported }
