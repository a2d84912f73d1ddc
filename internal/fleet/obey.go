package fleet

import (
	"context"
	"encoding/json"
	"os"
	"path/filepath"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/certrotor/certrotor/internal/disk"
)

// servingFirst is how long the client certificate waits for the serving one. One from
// a new CA makes the node replace its serving certificate, and so must come second.
const servingFirst = 10 * time.Second

// progress is the latest order, as the serial numbers that it retires. A new
// certificate ends its part in the order, whoever signed it, so no order can loop.
type progress struct {
	Version int               `json:"v"`
	ID      string            `json:"id"`
	Retire  map[string]string `json:"retire,omitempty"`
}

func (p *progress) isBehind(object *corev1.Node) bool {
	id := parseOrder(object.Annotations[OrderAnnotation]).ID
	return id != "" && id != p.ID
}

func (p *progress) remaining(serials map[string]string) map[string]bool {
	names := map[string]bool{}
	for name, serial := range p.Retire {
		if serials[name] == serial {
			names[name] = true
		}
	}
	return names
}

func (m *Member) serials() map[string]string {
	all := map[string]string{}
	for name, each := range m.managers() {
		cert := each.Status().Certificate
		if current := each.Current(); current != nil {
			cert = current.Leaf // It changes before the status does, and it is the one that Renew replaces.
		}
		if cert != nil {
			all[name] = cert.SerialNumber.Text(16)
		}
	}
	return all
}

func (m *Member) progressPath() string { return filepath.Join(m.Dir, ".fleet-order.json") }

func (m *Member) loadProgress() *progress {
	var p progress
	data, _ := os.ReadFile(m.progressPath())
	if err := json.Unmarshal(data, &p); err != nil {
		return new(progress)
	}
	return &p
}

func (m *Member) obeyOrders(ctx context.Context) {
	var (
		held       = m.atStart
		asked      = map[string]bool{}
		clientTurn <-chan time.Time
	)
	for ctx.Err() == nil {
		objectChanged, clientChanged, servingChanged := m.Node.ObjectChanged(), statusChanged(m.Node.Client()), statusChanged(m.Node.Serving())
		if object := m.Node.Object(); object != nil {
			if m.progress.Load().isBehind(object) {
				m.accept(parseOrder(object.Annotations[OrderAnnotation]), held)
				clear(asked)
			}
			held = m.serials()
		}
		remaining := m.progress.Load().remaining(m.serials())
		if remaining[Serving] && !asked[Serving] {
			asked[Serving], clientTurn = true, time.After(servingFirst)
			m.Node.Serving().Renew()
		}
		if remaining[Client] && !asked[Client] && (!remaining[Serving] || clientTurn == nil) {
			asked[Client] = true
			m.Node.Client().Renew()
		}
		select {
		case <-ctx.Done():
		case <-objectChanged:
		case <-clientChanged:
		case <-servingChanged:
		case <-clientTurn:
			clientTurn = nil
		}
	}
}

// accept spares a certificate that is newer than held, the node's last sight of its Node.
func (m *Member) accept(o order, held map[string]string) {
	p, cas := &progress{Version: version, ID: o.ID, Retire: map[string]string{}}, m.trusted()
	for name, each := range m.managers() {
		if held[name] != "" && !describe(name, each, cas).issuedBy(o.UnlessIssuedBy) {
			p.Retire[name] = held[name]
		}
	}
	data, _ := json.Marshal(p)
	disk.RemoveLeftovers(m.progressPath())
	if err := (disk.Writer{}).WriteFile(m.progressPath(), data, 0o600); err != nil {
		m.Logger.Warn("a restart will repeat the order to renew", "error", err)
	}
	m.Logger.Info("taking an order to renew", "order", o.ID, "certificates", len(p.remaining(m.serials())))
	m.progress.Store(p)
}
