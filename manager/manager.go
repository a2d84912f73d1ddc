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
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"

	"github.com/certrotor/certrotor/internal/latest"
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
	again := m.started.Swap(true)
	if again {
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
	for {
		changed := m.Changed()
		if current := m.Current(); current != nil {
			return current, nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return nil, fmt.Errorf("%w: %w", statusError{m.Status()}, ctx.Err())
		}
	}
}

// Changed returns a channel that is closed when [Manager.Current] next changes.
// Any number of readers may wait on it. Call it before Current to miss nothing.
func (m *Manager) Changed() <-chan struct{} { return m.current.Changed() }

// Status returns a snapshot.
func (m *Manager) Status() Status { return m.status.Load().clone() }

// StatusChanged is to [Manager.Status] what [Manager.Changed] is to Current.
func (m *Manager) StatusChanged() <-chan struct{} { return m.status.Changed() }
