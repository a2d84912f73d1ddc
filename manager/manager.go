// Package manager keeps one certificate valid: it decides when to ask, asks,
// checks the answer, stores it, and hands it to TLS handshakes.
//
// It recovers by itself from denials, bad answers, API outages and failing
// disks, with one request for each needed certificate. [Manager.Status] says
// what it is doing and why.
package manager

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/names"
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
