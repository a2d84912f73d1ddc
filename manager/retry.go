package manager

// Retry ends a back-off after API errors, as when credentials were replaced.
// Unlike [Manager.Renew], it never makes a certificate due.
func (m *Manager) Retry() {
	if m.Status().State == BackingOff {
		m.order(func(o *orders) { o.reconnect++ })
	}
}
