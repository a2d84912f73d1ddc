// Package manager keeps one certificate valid: it decides when to ask, asks,
// checks the answer, stores it, and hands it to TLS handshakes.
//
// It recovers by itself from denials, bad answers, API outages and failing
// disks, with one request for each needed certificate. [Manager.Status] says
// what it is doing and why.
//
// # Answers
//
// An answer is refused if it is for another key, has the wrong usages, has expired, or starts over five minutes ahead.
// One that lacks a name is used unless the current certificate has that name, and is asked for again. One with more names is fine.
// One that is backdated, or cut to its CA's end, is not due before half of the time that it had left on arrival.
//
// # The store
//
// The store is called off the loop, one call at a time. If a call fails or takes over five seconds, the manager goes on from
// memory and tries again. It loads the store at each Config.PollInterval, and writes again what is missing.
package manager

import (
	"cmp"
	"context"
	"crypto"
	"crypto/ecdsa"
	"crypto/rsa"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/utils/clock"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/names"
	"github.com/certrotor/certrotor/jitter"
	"github.com/certrotor/certrotor/keys"
	"github.com/certrotor/certrotor/store"
)

// A Manager is safe for concurrent use.
type Manager struct {
	current latest.Value[tls.Certificate]
	status  latest.Value[Status]

	mu     sync.Mutex
	inputs inputs
	wake   latest.Wakeup

	loop *loop
	// While it is running, the loop withdraws an expired certificate.
	started, running atomic.Bool
}

// New checks config and loads the store, so a stored certificate can be served
// at once. It starts nothing and sends nothing.
func New(config Config) (*Manager, error) {
	if err := config.validate(); err != nil {
		return nil, err
	}
	config.Logger = cmp.Or(config.Logger, slog.Default())
	if config.Store == nil {
		config.Store = new(store.Memory)
	}
	m := &Manager{wake: latest.NewWakeup()}
	m.inputs.clientFor = config.ClientFor
	if config.Client != nil {
		m.SetClient(config.Client)
	}
	m.ClearTemplate(nil)
	if config.Template != nil {
		if err := m.SetTemplate(*config.Template); err != nil {
			return nil, err
		}
	}
	l, err := newLoop(m, config)
	if err != nil {
		return nil, err
	}
	m.loop = l
	return m, nil
}

// Run keeps the certificate valid until ctx ends, and then returns nil with no
// goroutine left, but for a call that a store never returns from. A pending
// request stays in the store for the next start. A Manager runs once.
func (m *Manager) Run(ctx context.Context) error {
	if !m.started.CompareAndSwap(false, true) {
		return errors.New("the manager has already been run")
	}
	var checking sync.WaitGroup
	if m.loop.config.Keys != nil {
		checking.Go(func() { m.checkKeys(ctx) })
	}
	m.loop.run(ctx)
	checking.Wait()
	return nil
}

// Current returns the certificate, or nil if there is none or it has expired.
// It never waits. The caller must not modify the result.
func (m *Manager) Current() *tls.Certificate {
	if !m.running.Load() && m.hasExpired() {
		return nil
	}
	return m.current.Load()
}

func (m *Manager) hasExpired() bool {
	leaf := m.status.Load().Certificate
	return leaf != nil && !m.loop.clock.Now().Before(leaf.NotAfter)
}

// GetCertificate is for [tls.Config.GetCertificate]. Leave that Config's
// Certificates empty, or clients that dial an IP bypass it.
func (m *Manager) GetCertificate(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	if current := m.Current(); current != nil {
		return current, nil
	}
	return nil, fmt.Errorf("no valid certificate: %w", statusError{m.Status()})
}

// GetClientCertificate is for [tls.Config.GetClientCertificate]. With no
// certificate the handshake goes on without one, so that a token can still work.
func (m *Manager) GetClientCertificate(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
	if current := m.Current(); current != nil {
		return current, nil
	}
	return new(tls.Certificate), nil
}

// Wait returns the certificate as soon as there is one. If ctx ends first, the
// error says why there is none, and wraps both ctx's error and [Status.Err].
func (m *Manager) Wait(ctx context.Context) (*tls.Certificate, error) {
	for range latest.Changes(ctx, m.Changed) {
		if current := m.Current(); current != nil {
			return current, nil
		}
	}
	return nil, fmt.Errorf("%w: %w", statusError{m.Status()}, ctx.Err())
}

// Changed returns a channel that is closed when [Manager.Current] next changes.
// Any number of readers may wait on it. Call it before Current to miss nothing.
func (m *Manager) Changed() <-chan struct{} { return m.current.Changed() }

// Status returns a snapshot.
func (m *Manager) Status() Status { return m.status.Load().clone() }

// StatusChanged is to [Manager.Status] what [Manager.Changed] is to Current.
func (m *Manager) StatusChanged() <-chan struct{} { return m.status.Changed() }

// inputs are what callers have told the loop. The counters tell it what is new.
type inputs struct {
	template   csr.Template
	wanted     names.Set
	noTemplate error

	// cas is replaced, never modified.
	cas []*x509.Certificate

	clientFor     func(*tls.Certificate) (csr.Client, error)
	reconnect     int
	renewals      int
	supersessions int

	rejected  *tls.Certificate
	rejection error
	keyCheck  keyCheck
}

func (m *Manager) setInputs(change func(*inputs)) {
	m.mu.Lock()
	change(&m.inputs)
	m.mu.Unlock()
	m.wake.Send()
}

func (m *Manager) readInputs() inputs {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.inputs
}

// SetTemplate sets the names to ask for. Other names than before start a
// request at once, in place of a pending one. After ten changes in a row,
// changes are acted on once a minute. An invalid template changes nothing.
func (m *Manager) SetTemplate(template csr.Template) error {
	template, err := template.Normalize()
	if err == nil {
		m.setInputs(func(in *inputs) { in.template, in.wanted, in.noTemplate = template, template.Names(), nil })
	}
	return err
}

// ClearTemplate keeps the current certificate, and asks for nothing until the
// next SetTemplate. The status and the log give why as the cause.
func (m *Manager) ClearTemplate(why error) {
	if why == nil {
		why = errors.New("none has been set")
	}
	m.setInputs(func(in *inputs) { in.wanted, in.noTemplate = nil, fmt.Errorf("no template: %w", why) })
}

// SetClient replaces the API client, and tries it at once even after API
// errors. A pending request is taken up again, not repeated. Nil means no client.
func (m *Manager) SetClient(client csr.Client) {
	m.setInputs(func(in *inputs) {
		in.reconnect++
		in.clientFor = nil
		if client != nil {
			in.clientFor = func(*tls.Certificate) (csr.Client, error) { return client, nil }
		}
	})
}

// SetCAs offers CAs from which to complete the chain. The intermediates among them that
// a signer has left out are added to the certificate, and stored with it. Nothing is verified against them.
func (m *Manager) SetCAs(cas []*x509.Certificate) {
	m.setInputs(func(in *inputs) { in.cas = slices.Clone(cas) })
}

// Renew asks for a new certificate now, whatever the deadline, the back-off and the throttle.
// A pending request counts as that renewal. [Manager.Changed] tells of the result.
func (m *Manager) Renew() { m.setInputs(func(in *inputs) { in.renewals++ }) }

// SetRejected says that peers no longer accept cert, as after a cluster is
// rebuilt. If cert is still the current one, it is kept until a replacement has
// arrived, and [Config.ClientFor] gets nil. A nil cause takes the report back.
func (m *Manager) SetRejected(cert *tls.Certificate, cause error) {
	if cause == nil {
		cert = nil
	}
	m.setInputs(func(in *inputs) {
		if in.rejected != cert {
			in.reconnect++
		}
		in.rejected, in.rejection = cert, cause
	})
}

// Retry ends a back-off after API errors, as when credentials were replaced.
// Unlike [Manager.Renew], it never makes a certificate due.
func (m *Manager) Retry() {
	if m.Status().State != Requesting {
		m.setInputs(func(in *inputs) { in.reconnect++ })
	}
}

// Supersede gives up the pending request, and makes another at once if a certificate
// is needed. It is for new credentials: an approver judges a request by who filed it.
func (m *Manager) Supersede() { m.setInputs(func(in *inputs) { in.supersessions++ }) }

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
	// RefusalBackoff follows a denial or a bad answer. Zero means [jitter.RefusalBackoff].
	RefusalBackoff jitter.Backoff
	// Lenient asks no more of the signer than client-go does. A certificate with fewer usages is better
	// than none, and of the names only the common name, the organizations, DNS names and IPs must be there.
	Lenient bool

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
