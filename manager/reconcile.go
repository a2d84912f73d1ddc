package manager

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/store"
)

// resume carries on from what the store holds at the start.
func (l *loop) resume(stored store.State) error {
	if stored.Current != nil {
		found, err := newCertificate(*stored.Current, l.config)
		if err != nil {
			return fmt.Errorf("the stored certificate: %w", err)
		}
		shared := l.config.Bootstrap
		found.shared = shared != nil && slices.EqualFunc(shared.Certificate, found.Pair.Certificate, bytes.Equal)
		l.adopt(found)
	}
	if stored.Pending != nil && !l.own.hasKey(stored.Pending) {
		l.pending = &pending{Pending: stored.Pending, filed: true}
	}
	l.report.passedOver(stored.Damage)
	l.loaded, l.saver.saved = true, stored.Pending
	return nil
}

// adopt takes up a stored certificate. That is no reason to ask again at once for a name that it lacks.
func (l *loop) adopt(found *certificate) {
	l.own, l.saver.lastStored, l.lastAsked = found, found.leaf, found.requested
	if len(found.lacking) > 0 {
		l.pace.issued([]Reason{Incomplete}, earlier(found.Received, l.now), found)
		l.report.set(MissingNames, found.lackingError())
	}
}

// reconcileCertificate has what the store lost written again, and takes up what a replica stored.
// A sound certificate from another program stays in the store until the next rotation.
func (l *loop) reconcileCertificate(stored store.State) {
	var found *certificate
	if stored.Current != nil {
		found, _ = newCertificate(*stored.Current, l.config)
	}
	switch {
	case found != nil && l.own != nil && found.leaf.Equal(l.own.leaf):
		if len(found.Pair.Certificate) >= len(l.own.Pair.Certificate) {
			l.saver.unsaved = nil
		}
		l.replaced, found = nil, l.own // One parsed copy is enough.
	case found == nil || stored.Damage != nil && l.own != nil:
		if l.own != nil && l.saver.unsaved == nil {
			l.saver.unsaved = new(l.own.Entry)
			l.report.lost(stored.Damage)
		}
		return
	case found.leaf.Equal(l.saver.lastStored):
	case found.Received.IsZero():
		l.replaced = l.own
		l.report.secondWriter()
	case l.prefers(found):
		l.stopAttempt()
		l.report.rotated(cmp.Or(l.decision.reason, Resumed), "", found)
		l.pace.issued(nil, l.now, found)
		l.adopt(found)
		if l.pending != nil && found.hasKey(l.pending.Pending) {
			l.pending = nil
		}
		l.forced, l.saver.unsaved = false, nil
	case l.own != nil && slices.Equal(found.requested, l.own.requested) && found.Pair.Leaf.NotBefore.Before(l.own.Pair.Leaf.NotBefore):
		// A replica that starts now would take the older one, as after a restore from a backup.
		l.saver.unsaved = new(l.own.Entry)
		l.report.lost(errors.New("the store has an older certificate again"))
	}
	l.saver.lastStored = found.leaf
}

// prefers leaves out a certificate for other names, or replicas with two configurations would undo each other's work.
func (l *loop) prefers(found *certificate) bool {
	sameNames := l.wanted == nil || found.wasRequested(l.wanted)
	return found.check(l.config.Spec, l.now) == nil && !found.outdated && sameNames &&
		(l.own == nil || !found.Pair.Leaf.NotBefore.Before(l.own.Pair.Leaf.NotBefore))
}

// reconcilePending takes up a replica's request for the same certificate in place of our own.
func (l *loop) reconcilePending(stored *store.Pending) {
	switch saved := l.saver.saved; {
	case stored == nil:
		l.saver.saved, l.saver.uncertain = nil, false
	case saved != nil && saved.Name == stored.Name || l.own.hasKey(stored):
	default:
		found := &pending{Pending: stored, filed: true}
		l.recognize(found)
		if found.fits(l.wanted) || l.wanted == nil {
			l.stopAttempt()
			l.pending, l.saver.saved, l.saver.uncertain = found, stored, false
		}
	}
}

// hasKey reports whether c, which may be nil, is the answer to p. A kill can fall
// between saving a certificate and removing its pending key.
func (c *certificate) hasKey(p *store.Pending) bool {
	return c != nil && pemfile.SameKey(c.leaf.PublicKey, p.Key.Public())
}
