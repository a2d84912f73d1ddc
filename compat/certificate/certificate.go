// Package certificate has the API of k8s.io/client-go/util/certificate, over
// certrotor's manager. A program switches by changing that import.
//
// It then resumes its request after a restart, recovers from damaged files and
// bad answers, and keeps a certificate's deadline through restarts.
package certificate

import (
	"context"
	"crypto"
	"crypto/rsa"
	"crypto/tls"
	"crypto/x509"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	"k8s.io/client-go/kubernetes"
)

// A Manager keeps one certificate valid.
type Manager interface {
	// Start begins to rotate, in the background.
	Start()
	// Stop ends that for good, and does not wait.
	Stop()
	// Current returns the certificate, or nil if there is none or it has expired.
	Current() *tls.Certificate
	// ServerHealthy reports whether the API server answered the latest call.
	ServerHealthy() bool
}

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
	// CertificateStore keeps the pair. One from [NewFileStore] also keeps a pending request.
	CertificateStore Store
	// The bootstrap pair goes into an empty store, and is replaced at the first chance, also after a restart.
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

// A ClientsetFunc gets the current certificate, or nil if there is no valid one.
type ClientsetFunc func(current *tls.Certificate) (kubernetes.Interface, error)

// A Store keeps a certificate and its key.
type Store interface {
	// Current returns a [*NoCertKeyError] if there is no pair.
	Current() (*tls.Certificate, error)
	// Update replaces the pair with this one, in PEM.
	Update(cert, key []byte) (*tls.Certificate, error)
}

// A NoCertKeyError says that a Store is empty.
type NoCertKeyError string

func (e *NoCertKeyError) Error() string { return string(*e) }

// A Histogram is a metric of many values.
type Histogram interface{ Observe(float64) }

// A Counter is a metric that only rises.
type Counter interface{ Inc() }

// A Gauge is a metric of one value.
type Gauge interface{ Set(float64) }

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
