package manager

import (
	"crypto/tls"
	"fmt"
	"reflect"
)

func (l *loop) publishCertificate() {
	var current *tls.Certificate
	if l.held != nil && !l.held.expired(l.now) {
		current = l.held.Pair
	}
	l.manager.current.Store(current)
}

// publish makes the certificate and the status visible, and returns the status.
func (l *loop) publish() Status {
	l.publishCertificate()
	s := Status{
		State: l.decision.state, Reason: l.decision.reason, Err: l.report.err, StoreErr: l.report.storeErr,
		Damage: l.report.damage, Rotations: l.report.rotations, Failures: l.report.failures,
	}
	if l.attempt != nil {
		if stage := l.attempt.stage.Load(); stage != nil {
			s.Stage = *stage
		}
	}
	// A moot failure counts again if its names come back while its back-off lasts.
	if l.report.moot && s.State != BackingOff || s.Stage != "" && l.report.cause == APIError {
		s.Err = nil
	}
	if rejection := l.rejection(); rejection != nil && s.Err != nil {
		s.Err = fmt.Errorf("%w; %w", rejection, s.Err)
	} else if rejection != nil {
		s.Err = rejection
	}
	switch s.State {
	case NoTemplate:
		s.Err = l.orders.noTemplate
	case BackingOff, Throttled:
		s.RetryAt = l.decision.until
	}
	if l.held != nil {
		s.Certificate, s.RotateAt = l.held.Pair.Leaf, l.held.due
	}
	if p := l.pending; p != nil && !p.shelved && !p.spent {
		s.Request, s.Since = p.Name, p.Since
	}
	if last := l.manager.status.Load(); last == nil || !reflect.DeepEqual(*last, s) {
		l.manager.status.Store(new(s.clone()))
	}
	return s
}
