package manager

import (
	"fmt"

	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/store"
)

// newLoop carries on from the store, and publishes what it finds there.
func newLoop(m *Manager, config Config) (*loop, error) {
	stored, err := config.Store.Load()
	if err != nil {
		return nil, fmt.Errorf("load the stored certificate: %w", err)
	}
	l := &loop{manager: m, config: config, clock: wallclock.Clock{Source: config.Clock}, report: newReport(config.Logger, stored.Damage)}
	l.now = l.clock.Now()
	l.keeper = keeper{store: config.Store, saved: stored.Pending}
	if stored.Current != nil {
		if err := l.adopt(*stored.Current); err != nil {
			return nil, fmt.Errorf("the stored certificate: %w", err)
		}
	}
	// A kill can fall between saving a certificate and removing its pending key.
	if p := stored.Pending; p != nil && (l.own == nil || !pemfile.SameKey(l.own.Pair.Leaf.PublicKey, p.Key.Public())) {
		l.pending = &pending{Pending: p, filed: true}
	}
	if config.Bootstrap != nil {
		if l.bootstrap, err = newHolding(store.Entry{Pair: config.Bootstrap}, config); err != nil {
			return nil, fmt.Errorf("the bootstrap pair: %w", err)
		}
		l.bootstrap.shared = true
	}
	l.think()
	l.publish()
	return l, nil
}

// adopt takes up a stored certificate. A restart is no reason to ask again at once for a name that it lacks.
func (l *loop) adopt(entry store.Entry) (err error) {
	if l.own, err = newHolding(entry, l.config); err != nil {
		return err
	}
	l.lastAsked = l.own.requested
	if len(l.own.lacking) > 0 {
		l.pace.issued([]Reason{Incomplete}, earlier(entry.Received, l.now), l.own)
		l.report.err, l.report.cause = l.own.lackingError(), MissingNames
	}
	return nil
}
