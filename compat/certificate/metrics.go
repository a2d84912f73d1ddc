package certificate

import (
	"context"
	"maps"
	"time"

	"github.com/certrotor/certrotor/manager"
)

// observe calls the metric hooks for what happens after the status before, until ctx ends.
func (c Config) observe(ctx context.Context, m *manager.Manager, before manager.Status) {
	for ctx.Err() == nil {
		changed, now := m.StatusChanged(), m.Status()
		delete(now.Failures, manager.DamagedStore)
		for cause, count := range now.Failures {
			for range count - before.Failures[cause] {
				c.countFailure()
			}
		}
		if c.CertificateRotation != nil && before.Certificate != nil && !maps.Equal(now.Rotations, before.Rotations) {
			c.CertificateRotation.Observe(time.Since(before.Certificate.NotBefore).Seconds())
		}
		before = now
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
}

func (c Config) countFailure() {
	if c.CertificateRenewFailure != nil {
		c.CertificateRenewFailure.Inc()
	}
}
