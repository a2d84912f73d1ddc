package manager

import (
	"cmp"
	"crypto"
	"crypto/ecdsa"
	"crypto/rsa"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/certrotor/certrotor/keys"

	"k8s.io/utils/clock"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/jitter"
)

// Config describes one certificate. Only Spec is required.
type Config struct {
	// Spec names the signer, the usages and the lifetime.
	Spec csr.Spec
	// Template is the names to ask for. It can come later, and change: see [Manager.SetTemplate].
	Template *csr.Template
	KeyType  csr.KeyType
	// Keys, in place of KeyType, makes the keys. The Store needs it too.
	Keys   keys.Provider
	Window jitter.Window

	// Client reaches the API. It can come later: see [Manager.SetClient].
	Client csr.Client
	// ClientFor, in place of Client, is called before each try. It gets the
	// current certificate to authenticate with, or nil if there is none, it
	// was rejected, or it was issued for another subject. Its error is reported and retried as an API error.
	ClientFor func(current *tls.Certificate) (csr.Client, error)

	// Store is memory if nil.
	Store Store
	// Bootstrap is a pair that hosts may share. It is used whenever there is
	// no other valid one, is replaced at the first chance, and is never stored.
	Bootstrap *tls.Certificate

	// Logger is slog.Default() if nil.
	Logger *slog.Logger
	// Clock is the wall clock, for tests that make it jump. Timers do not use it.
	Clock clock.PassiveClock
	// PollInterval is how often to look for a jump of the wall clock, and to load a
	// Store that is no [WatchedStore]. Zero means 50 s. A day keeps a simulated year quick.
	PollInterval time.Duration
}

func (c Config) validate() error {
	if c.Client != nil && c.ClientFor != nil {
		return errors.New("set Client or ClientFor, not both")
	}
	if c.Keys != nil && c.KeyType != "" {
		return errors.New("set KeyType or Keys, not both")
	}
	if c.PollInterval < 0 {
		return errors.New("the poll interval is negative")
	}
	return errors.Join(c.Spec.Validate(), c.KeyType.Validate(), c.Window.Validate())
}

func (c Config) generateKey() (crypto.Signer, error) {
	if c.Keys != nil {
		return c.Keys.Generate()
	}
	return c.KeyType.Generate()
}

// couldGenerate reports whether key is of the kind that is asked for now.
func (c Config) couldGenerate(key crypto.Signer) bool {
	if c.Keys != nil {
		_, err := c.Keys.Encode(key)
		return !errors.Is(err, errors.ErrUnsupported)
	}
	kind := csr.Ed25519
	switch public := key.Public().(type) {
	case *ecdsa.PublicKey:
		kind = csr.KeyType(fmt.Sprint("p", public.Params().BitSize))
	case *rsa.PublicKey:
		kind = csr.KeyType(fmt.Sprint("rsa", public.N.BitLen()))
	}
	return kind == cmp.Or(c.KeyType, csr.P256)
}
