package manager

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/names"
)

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
