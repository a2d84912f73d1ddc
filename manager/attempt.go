package manager

import (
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
	// filed means that the cluster may have it, and spent that it was refused.
	filed, spent bool
	// shelved means that it is no longer needed. It leaves the store, but is
	// taken up again if a flapping address comes back.
	shelved bool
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

// pendingFits reports whether the pending request can still give what is wanted.
func (l *loop) pendingFits() bool {
	p := l.pending
	if p == nil || p.spent || l.wanted == nil {
		return false
	}
	if p.request == nil {
		if request, err := csr.New(p.Key, l.config.Spec, l.orders.template); err == nil && request.Name() == p.Name {
			p.request, p.names, l.lastAsked = request, l.wanted, l.wanted
		}
	}
	return slices.Equal(p.names, l.wanted)
}

func (l *loop) startAttempt(ctx context.Context) {
	if !l.pendingFits() {
		l.stopAttempt()
		if err := l.replacePending(); err != nil {
			l.report.failed(APIError, err)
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
	if p.reason == "" || p.shelved {
		p.reason, p.shelved = l.decision.reason, false
		l.report.requesting(p, l.rejection())
	}
	// The key is stored before the request leaves. If the disk refuses, the request
	// leaves all the same: a spare request after a crash is better than a stranded node.
	l.save()

	var credential *tls.Certificate
	if !l.rejected {
		credential = l.manager.Current()
	}
	ctx, cancel := context.WithCancel(ctx)
	a := &attempt{cancel: cancel, result: make(chan result, 1), started: l.now}
	l.attempt = a
	clientFor, request, wake := l.orders.clientFor, p.request, l.manager.wake
	go func() {
		var r result
		var client csr.Client
		if client, r.err = clientFor(credential); r.err == nil {
			r.pair, r.err = request.Obtain(ctx, client, func(stage csr.Stage) { a.stage.Store(&stage); wake.Send() })
		}
		a.result <- r
	}()
}

func (l *loop) replacePending() error {
	key, err := l.config.KeyType.Generate()
	if err != nil {
		return fmt.Errorf("generate a key: %w", err)
	}
	request, err := csr.New(key, l.config.Spec, l.orders.template)
	if err != nil {
		return err
	}
	l.pending = &pending{Pending: &store.Pending{Key: key, Name: request.Name(), Since: l.now}, request: request, names: l.wanted}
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
	l.attempt = nil
	return reached
}

func (l *loop) rejection() error {
	if !l.rejected {
		return nil
	}
	return l.orders.rejection
}
