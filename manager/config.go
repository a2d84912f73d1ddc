package manager

import (
	"crypto/tls"
	"errors"
	"log/slog"

	"k8s.io/utils/clock"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/jitter"
	"github.com/certrotor/certrotor/store"
)

// A Store keeps a certificate across restarts. [store.Files] and [store.Memory] are Stores.
type Store interface {
	Load() (store.State, error)
	Save(store.Entry) error
	// SavePending with nil removes the pending request.
	SavePending(*store.Pending) error
}

// Config describes one certificate. Only Spec is required.
type Config struct {
	// Spec names the signer, the usages and the lifetime.
	Spec csr.Spec
	// Template is the names to ask for. It can come later, and change: see [Manager.SetTemplate].
	Template *csr.Template
	KeyType  csr.KeyType
	Window   jitter.Window

	// Client reaches the API. It can come later: see [Manager.SetClient].
	Client csr.Client
	// ClientFor, in place of Client, is called before each try. It gets the
	// current certificate to authenticate with, or nil if there is none or it
	// was rejected. Its error is reported and retried as an API error.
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
}

func (c Config) validate() error {
	if c.Client != nil && c.ClientFor != nil {
		return errors.New("set Client or ClientFor, not both")
	}
	return errors.Join(c.Spec.Validate(), c.KeyType.Validate(), c.Window.Validate())
}
