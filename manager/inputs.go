package manager

import (
	"crypto/tls"
	"errors"
	"fmt"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/names"
)

// orders are what callers have told the loop. The counters tell it what is new.
type orders struct {
	template   csr.Template
	wanted     names.Set
	noTemplate error

	clientFor func(*tls.Certificate) (csr.Client, error)
	reconnect int
	renewals  int

	rejected  *tls.Certificate
	rejection error
}

func (m *Manager) order(change func(*orders)) {
	m.mu.Lock()
	change(&m.orders)
	m.mu.Unlock()
	m.wake.Send()
}

func (m *Manager) readOrders() orders {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.orders
}

// SetTemplate sets the names to ask for. Other names than before start a
// request at once, in place of a pending one. After ten changes in a row,
// changes are acted on once a minute. An invalid template changes nothing.
func (m *Manager) SetTemplate(template csr.Template) error {
	template, err := template.Normalize()
	if err == nil {
		m.order(func(o *orders) { o.template, o.wanted, o.noTemplate = template, template.Names(), nil })
	}
	return err
}

// ClearTemplate keeps the current certificate, and asks for nothing until the
// next SetTemplate. The status and the log give why as the cause.
func (m *Manager) ClearTemplate(why error) {
	if why == nil {
		why = errors.New("none has been set")
	}
	m.order(func(o *orders) { o.wanted, o.noTemplate = nil, fmt.Errorf("no template: %w", why) })
}

// SetClient replaces the API client, and tries it at once even after API
// errors. A pending request is taken up again, not repeated. Nil means no client.
func (m *Manager) SetClient(client csr.Client) {
	m.order(func(o *orders) {
		o.reconnect++
		o.clientFor = nil
		if client != nil {
			o.clientFor = func(*tls.Certificate) (csr.Client, error) { return client, nil }
		}
	})
}

// Renew asks for a new certificate now, whatever the deadline and the back-off.
// A pending request counts as that renewal. [Manager.Changed] tells of the result.
func (m *Manager) Renew() { m.order(func(o *orders) { o.renewals++ }) }

// SetRejected says that peers no longer accept cert, as after a cluster is
// rebuilt. If cert is still the current one, it is kept until a replacement is
// in hand, and [Config.ClientFor] gets nil. A nil cause takes the report back.
func (m *Manager) SetRejected(cert *tls.Certificate, cause error) {
	if cause == nil {
		cert = nil
	}
	m.order(func(o *orders) {
		if o.rejected != cert {
			o.reconnect++
		}
		o.rejected, o.rejection = cert, cause
	})
}

// Retry ends a back-off after API errors, as when credentials were replaced.
// Unlike [Manager.Renew], it never makes a certificate due.
func (m *Manager) Retry() {
	if m.Status().State != Requesting {
		m.order(func(o *orders) { o.reconnect++ })
	}
}
