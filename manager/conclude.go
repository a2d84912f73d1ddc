package manager

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"time"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/chain"
	"github.com/certrotor/certrotor/internal/kube/csrobject"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/keys"
	"github.com/certrotor/certrotor/store"
)

// steadyAttempt is how long an attempt must have worked for its failure to count as the first in a row.
const steadyAttempt = 30 * time.Second

// conclude acts on the result of an attempt.
func (l *loop) conclude(ctx context.Context, r result) {
	steady := l.now.Sub(l.attempt.started) >= steadyAttempt
	reached := l.endAttempt()
	if reached && steady {
		l.pace.apiErrors.Reset()
	}
	p := l.pending
	ended, isOutcome := errors.AsType[*csr.Error](r.err)
	switch {
	case r.err == nil:
		l.receive(r.pair)
		taken := l.pending == nil
		l.awaitSave(ctx)
		if taken {
			l.publishAnswer()
		}
	case errors.Is(r.err, keys.ErrLost):
		// The pending key cannot sign its CSR, so the next attempt makes another.
		p.refused = true
		l.report.failed(KeyError, r.err)
		l.pace.apiFailed(p.names, l.now, 0)
	case !isOutcome:
		l.report.failed(APIError, r.err)
		l.pace.apiFailed(p.names, l.now, listwatch.RetryAfter(r.err))
	case ended.Outcome == csr.Deleted:
		l.report.failed(Cause(ended.Outcome), ended)
		l.pace.apiFailed(p.names, l.now, 0)
	case l.takeLifetimeLimit(ended):
		p.refused = true
	default:
		l.refuse(Cause(ended.Outcome), ended)
	}
}

// takeLifetimeLimit notes a new limit in a denial, and reports whether to ask again at once.
// Only the first limit skips the back-off, so that no approver can drive a loop.
func (l *loop) takeLifetimeLimit(ended *csr.Error) bool {
	limit := csrobject.LifetimeLimit(ended.Reason, ended.Message)
	asked, next := l.specWithin(l.pending.LifetimeLimit), l.specWithin(limit)
	if ended.Outcome != csr.Denied || next.Validate() != nil || limit <= 0 || next.Lifetime == asked.Lifetime {
		return false
	}
	first := l.lifetimeLimit == 0
	l.lifetimeLimit = limit
	l.config.Logger.Info("the approver limits the lifetime; asking for that from now on", "lifetime", limit)
	return first
}

// refuse ends the pending request. Its key stays in the store until the next
// request, so that a process in a crash loop finds the refusal and adds nothing.
func (l *loop) refuse(cause Cause, err error) {
	l.pending.refused = true
	l.report.failed(cause, err)
	l.pace.refused(l.pending.names, l.now, l.current)
}

// receive checks an answer, and takes it if it is no worse than the current certificate.
func (l *loop) receive(pair *tls.Certificate) {
	p := l.pending
	pair = chain.Complete(pair, l.manager.readInputs().cas, l.now)
	answer, err := newCertificate(store.Entry{Pair: pair, Received: l.now, Signer: l.config.Spec.SignerName, Requested: p.names}, l.config)
	if err == nil {
		err = answer.check(l.config.Spec, l.now)
	}
	if err != nil {
		l.refuse(Cause(csr.BadAnswer), &csr.Error{Request: p.Name, Outcome: csr.BadAnswer, Message: err.Error()})
		return
	}
	if l.current != nil && !l.rejected && l.current.beats(answer, essential(l.wanted, l.config.Spec), l.now) {
		if len(answer.lacking) > 0 {
			l.refuse(MissingNames, fmt.Errorf("%w, so the present certificate stays", answer.lackingError()))
		}
		// Otherwise it answers an earlier template, and can be fetched again if that comes back.
		p.superseded = len(answer.lacking) == 0
		return
	}

	if old := l.own; old != nil {
		answer.gainedNoTime = answer.leaf.NotAfter.Equal(old.leaf.NotAfter) && answer.leaf.NotBefore.After(old.leaf.NotBefore)
	}
	l.own, l.pending, l.forced = answer, nil, false
	l.saver.unsaved = &answer.Entry
	l.report.rotated(p.reason, p.Name, answer)
	var repeatReasons []Reason
	if p.reason == Rejected || l.rejected {
		repeatReasons = append(repeatReasons, Rejected)
	}
	if len(answer.lacking) > 0 {
		repeatReasons = append(repeatReasons, Incomplete)
		l.report.failed(MissingNames, answer.lackingError())
	}
	l.pace.issued(repeatReasons, l.now, answer)
	// A certificate that is old on arrival shows a clock that runs ahead, by which the next is just as old.
	if l.now.Sub(answer.Pair.Leaf.NotBefore) > 2*clockSkew {
		l.pace.nextRotation = l.now.Add(leastRotationGap)
	}
}
