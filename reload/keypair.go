package reload

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/certrotor/certrotor/internal/chain"
	"github.com/certrotor/certrotor/internal/pemfile"
)

// KeyPairConfig names the files of a [KeyPair].
type KeyPairConfig struct {
	// CertFile holds the certificate and any intermediates, as PEM.
	CertFile string
	// KeyFile holds the private key, as PEM. The default is CertFile.
	KeyFile string
	// Poll is how often to read the files without a file event. The default is five seconds.
	Poll time.Duration
	// Logger defaults to slog.Default().
	Logger *slog.Logger
}

// A KeyPair is the last good certificate and key in some files. It is safe for concurrent use.
type KeyPair struct {
	files follower[tls.Certificate]
}

// NewKeyPair reads the files once. Files that may still come right, such as
// missing or mismatched ones, are no error: [KeyPair.Run] reports them and waits.
// A format that needs converting, such as DER or an encrypted key, is an error.
func NewKeyPair(config KeyPairConfig) (*KeyPair, error) {
	if config.CertFile == "" {
		return nil, errors.New("reload: CertFile is required")
	}
	certFile, keyFile := config.CertFile, cmp.Or(config.KeyFile, config.CertFile)
	k := &KeyPair{files: follower[tls.Certificate]{
		what: "key pair", paths: []string{certFile, keyFile},
		read: func(held *tls.Certificate) (*tls.Certificate, time.Time, error) {
			next, err := pemfile.LoadPair(certFile, keyFile)
			if err != nil {
				return nil, time.Time{}, err
			}
			leaf := chain.Leaf(next)
			if err := checkValidity(held, leaf, time.Now()); err != nil {
				return nil, time.Time{}, fmt.Errorf("%s: %w", certFile, err)
			}
			if held != nil && slices.EqualFunc(held.Certificate, next.Certificate, bytes.Equal) {
				next = held
			}
			return next, leaf.NotAfter, nil
		},
	}}
	if err := k.files.open(config.Poll, config.Logger); err != nil {
		return nil, err
	}
	return k, nil
}

// checkValidity lets a certificate from the future in only where nothing valid
// is held, since this host's clock may be the one that is wrong.
func checkValidity(held *tls.Certificate, next *x509.Certificate, now time.Time) error {
	holdsValid := held != nil && !now.Before(chain.Leaf(held).NotBefore) && !now.After(chain.Leaf(held).NotAfter)
	switch {
	case now.After(next.NotAfter):
		return fmt.Errorf("the certificate or an intermediate expired at %s", next.NotAfter.Format(time.RFC3339))
	case now.Before(next.NotBefore) && holdsValid:
		return fmt.Errorf("the certificate or an intermediate is not valid until %s", next.NotBefore.Format(time.RFC3339))
	}
	return nil
}

// Run follows the files until ctx ends, and then returns nil.
func (k *KeyPair) Run(ctx context.Context) error { return k.files.run(ctx) }

// Current returns the pair, or nil if there has been no good one. Do not modify it.
func (k *KeyPair) Current() *tls.Certificate { return k.files.value.Load() }

// Changed returns a channel that is closed at the next change. Call it before
// [KeyPair.Current] to miss nothing.
func (k *KeyPair) Changed() <-chan struct{} { return k.files.value.Changed() }

// Wait returns the pair as soon as there is one. If ctx ends first, the error
// also says what is wrong with the files.
func (k *KeyPair) Wait(ctx context.Context) (*tls.Certificate, error) { return k.files.wait(ctx) }

// Status returns a snapshot.
func (k *KeyPair) Status() Status { return *k.files.status.Load() }

// StatusChanged returns a channel that is closed when [KeyPair.Status] may next have changed.
func (k *KeyPair) StatusChanged() <-chan struct{} { return k.files.status.Changed() }

// GetCertificate is for [tls.Config.GetCertificate].
func (k *KeyPair) GetCertificate(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	return k.files.current()
}

// GetClientCertificate is for [tls.Config.GetClientCertificate].
func (k *KeyPair) GetClientCertificate(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
	return k.files.current()
}
