package manager

import (
	"crypto/tls"
	"fmt"
	"reflect"
)

func (l *loop) publishCertificate() {
	var current *tls.Certificate
	if l.current != nil && !l.current.expired(l.now) {
		current = l.current.Pair
	}
	l.manager.current.Store(current)
}

// publishAnswer makes a new certificate visible, as the answer to each Renew whose caller could not yet see it.
func (l *loop) publishAnswer() {
	l.manager.mu.Lock()
	defer l.manager.mu.Unlock()
	l.current, l.inputs.renewals = l.own, l.manager.inputs.renewals
	l.publishCertificate()
}

// publish makes the certificate and the status visible, and returns the status.
func (l *loop) publish() Status {
	l.publishCertificate()
	s := Status{
		State: l.decision.state, Reason: l.decision.reason, Err: l.report.failure.Err(), StoreErr: l.report.store.Err(),
		KeyErr: l.keyErr(), Damage: l.report.damage, Rotations: l.report.rotations, Failures: l.report.failures,
	}
	if l.attempt != nil {
		if stage := l.attempt.stage.Load(); stage != nil {
			s.Stage = *stage
		}
	}
	// An obsolete failure counts again if its names come back while its back-off lasts.
	if l.report.obsolete && s.State != BackingOff || s.Stage != "" && l.report.cause == APIError {
		s.Err = nil
	}
	if s.Err != nil && s.State != NoTemplate {
		s.Cause = l.report.cause
	}
	if rejection := l.rejection(); rejection != nil && s.Err != nil {
		s.Err = fmt.Errorf("%w; %w", rejection, s.Err)
	} else if rejection != nil {
		s.Err = rejection
	}
	switch s.State {
	case NoTemplate:
		s.Err = l.inputs.noTemplate
	case BackingOff, Throttled:
		s.RetryAt = l.decision.until
	}
	if l.current != nil {
		s.Certificate, s.RotateAt, s.GainedNoTime = l.current.leaf, l.current.due, l.current.gainedNoTime
		s.KeyUnchecked = l.config.Keys != nil && l.inputs.keyCheck.pair == nil && len(s.Rotations) == 0
	}
	if s.StoreErr == nil && l.replaced != nil && l.replaced == l.own {
		s.StoreErr = errSecondWriter
	}
	if p := l.pending; p != nil && !p.superseded && !p.refused {
		s.Request, s.Since = p.Name, p.Since
	}
	if last := l.manager.status.Load(); last == nil || !reflect.DeepEqual(*last, s) {
		l.manager.status.Store(new(s.clone()))
	}
	return s
}
