package manager

import (
	"crypto/tls"
	"errors"
	"fmt"
	"time"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/store"
)

// steadyAttempt is how long an attempt must have worked for its failure to count as the first in a row.
const steadyAttempt = 30 * time.Second

// conclude acts on the result of an attempt.
func (l *loop) conclude(r result) {
	steady := l.now.Sub(l.attempt.started) >= steadyAttempt
	if l.endAttempt() && steady {
		l.pace.apiErrors = 0
	}
	p := l.pending
	ended, isOutcome := errors.AsType[*csr.Error](r.err)
	switch {
	case r.err == nil:
		l.receive(r.pair)
	case !isOutcome:
		l.report.failed(APIError, r.err)
		l.pace.apiFailed(p.names, l.now, listwatch.RetryAfter(r.err))
	case ended.Outcome == csr.Deleted:
		l.report.failed(Cause(ended.Outcome), ended)
		l.pace.apiFailed(p.names, l.now, 0)
	default:
		l.refuse(Cause(ended.Outcome), ended)
	}
}

// refuse spends the pending request. Its key stays in the store until the next
// request, so that a process in a crash loop finds the refusal and adds nothing.
func (l *loop) refuse(cause Cause, err error) {
	l.pending.spent = true
	l.report.failed(cause, err)
	l.pace.refused(l.pending.names, l.now, l.held)
}

// receive checks an answer and stores it. The loop then publishes it.
func (l *loop) receive(pair *tls.Certificate) {
	p := l.pending
	answer, err := newHolding(store.Entry{Pair: pair, Received: l.now, Signer: l.config.Spec.SignerName, Requested: p.names}, l.config)
	if err == nil {
		err = answer.check(l.config.Spec, l.now)
	}
	if err != nil {
		l.refuse(Cause(csr.BadAnswer), &csr.Error{Request: p.Name, Outcome: csr.BadAnswer, Message: err.Error()})
		return
	}
	if l.held != nil && !l.rejected && l.held.beats(answer, essential(l.wanted, l.config.Spec), l.now) {
		if len(answer.lacking) > 0 {
			l.refuse(MissingNames, fmt.Errorf("%w, so the present certificate stays", answer.lackingError()))
		}
		// Otherwise it answers an earlier template, and can be fetched again if that comes back.
		p.shelved = len(answer.lacking) == 0
		return
	}

	l.own, l.pending, l.forced = answer, nil, false
	l.report.stored(l.keeper.keep(answer.Entry, l.now))
	l.report.rotated(p, answer)
	var doubts []Reason
	if p.reason == Rejected || l.rejected {
		doubts = append(doubts, Rejected)
	}
	if len(answer.lacking) > 0 {
		doubts = append(doubts, Incomplete)
		l.report.failed(MissingNames, answer.lackingError())
	}
	l.pace.issued(doubts, l.now, answer)
}

func (h *holding) lackingError() error {
	return fmt.Errorf("the signer left out %s", h.lacking)
}
