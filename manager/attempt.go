package manager

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"slices"
	"time"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/names"
	"github.com/certrotor/certrotor/store"
)

// pending is the latest request. It outlives any number of attempts.
type pending struct {
	*store.Pending
	// request and names are nil for a stored key until a template turns out to fit it.
	request *csr.Request
	names   names.Set
	// reason is why it was first tried in this run.
	reason Reason
	// filed means that the cluster may have it, and refused that it can give no certificate.
	filed, refused bool
	// superseded means that it is no longer needed. It leaves the store, but is
	// taken up again if a flapping address comes back.
	superseded bool
}

// An attempt is one call of Obtain, in its own goroutine.
type attempt struct {
	cancel  context.CancelFunc
	result  chan result
	stage   latest.Value[csr.Stage]
	started time.Time
}

type result struct {
	pair *tls.Certificate
	err  error
}

// recognize builds the request of a stored key, which may be nil, if that was made for what is wanted now.
func (l *loop) recognize(p *pending) {
	if p == nil || p.request != nil || l.wanted == nil || !l.config.couldGenerate(p.Key) {
		return
	}
	if request, err := csr.New(p.Key, l.specWithin(p.LifetimeLimit), l.inputs.template); err == nil && request.Name() == p.Name {
		p.request, p.names, l.lastAsked = request, l.wanted, l.wanted
		l.lifetimeLimit = cmp.Or(p.LifetimeLimit, l.lifetimeLimit)
	}
}

// specWithin returns the Spec with a lifetime of at most limit, unless that is zero.
func (l *loop) specWithin(limit time.Duration) csr.Spec {
	spec := l.config.Spec
	if limit > 0 {
		spec.Lifetime = min(cmp.Or(spec.Lifetime, limit), limit)
	}
	return spec
}

// fits reports whether p, which may be nil, can still give what is wanted.
func (p *pending) fits(wanted names.Set) bool {
	return p != nil && !p.refused && wanted != nil && slices.Equal(p.names, wanted)
}

func (l *loop) startAttempt(ctx context.Context) {
	if !l.pending.fits(l.wanted) {
		l.stopAttempt()
		if err := l.replacePending(); err != nil {
			l.report.failed(KeyError, err)
			l.pace.apiFailed(l.wanted, l.now, 0)
			l.manager.wake.Send()
			return
		}
	}
	if l.attempt != nil {
		return
	}
	if l.isChange() {
		l.pace.changed(l.now)
	}
	l.lastAsked = l.wanted
	p := l.pending
	if p.superseded {
		p.reason, p.superseded = "", false
	}
	// The key is stored before the request leaves. If the store fails or hangs, the request
	// leaves all the same: a spare request after a crash is better than a stranded node.
	if !l.saver.hasTried(p.Pending) {
		return
	}
	if p.reason == "" {
		p.reason = l.decision.reason
		l.report.requesting(p, l.rejection())
	}
	var credential *tls.Certificate
	if c := l.current; c != nil && !l.rejected && (c.shared || c.hasSubject(l.wanted)) {
		credential = l.manager.Current()
	}
	ctx, cancel := context.WithCancel(ctx)
	a := &attempt{cancel: cancel, result: make(chan result, 1), started: l.now}
	l.attempt = a
	clientFor, request, wake := l.inputs.clientFor, p.request, l.manager.wake
	go func() {
		var r result
		var client csr.Client
		client, r.err = clientFor(credential)
		if r.err == nil {
			r.pair, r.err = request.Obtain(ctx, client, func(stage csr.Stage) { a.stage.Store(&stage); wake.Send() })
		}
		a.result <- r
	}()
}

func (l *loop) replacePending() error {
	key, err := l.config.generateKey()
	if err != nil {
		return fmt.Errorf("generate a key: %w", err)
	}
	request, err := csr.New(key, l.specWithin(l.lifetimeLimit), l.inputs.template)
	if err != nil {
		return err
	}
	stored := &store.Pending{Key: key, Name: request.Name(), Since: l.now, LifetimeLimit: l.lifetimeLimit}
	l.pending = &pending{Pending: stored, request: request, names: l.wanted}
	return nil
}

func (l *loop) stopAttempt() {
	if l.attempt != nil {
		l.attempt.cancel()
		<-l.attempt.result
		l.endAttempt()
	}
}

// endAttempt returns whether the attempt saw its request in the cluster.
func (l *loop) endAttempt() (reached bool) {
	l.attempt.cancel()
	reached = l.attempt.stage.Load() != nil
	l.pending.filed = l.pending.filed || reached
	l.attempt, l.saver.triedPending = nil, nil // The next attempt first gives the store another chance.
	return reached
}

func (l *loop) rejection() error {
	if !l.rejected {
		return nil
	}
	return cmp.Or(l.keyErr(), l.inputs.rejection)
}
