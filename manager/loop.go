package manager

import (
	"context"
	"fmt"
	"time"

	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/store"
)

// The loop is the one goroutine that decides and acts. It owns every field here.
type loop struct {
	manager *Manager
	config  Config
	clock   wallclock.Clock
	now     time.Time

	orders orders
	facts
	decision decision
	pending  *pending
	attempt  *attempt
	keeper   keeper
	report   report
}

func newLoop(m *Manager, config Config) (*loop, error) {
	stored, err := config.Store.Load()
	if err != nil {
		return nil, fmt.Errorf("load the stored certificate: %w", err)
	}
	l := &loop{manager: m, config: config, clock: wallclock.Clock{Source: config.Clock}, report: newReport(config.Logger, stored.Damage)}
	l.now = l.clock.Now()
	l.keeper = keeper{store: config.Store, saved: stored.Pending}
	if stored.Pending != nil {
		l.pending = &pending{Pending: stored.Pending, filed: true}
	}
	if stored.Current != nil {
		if l.held, err = newHolding(*stored.Current, config); err != nil {
			return nil, fmt.Errorf("the stored certificate: %w", err)
		}
		l.lastAsked = l.held.requested
		if len(l.held.lacking) > 0 && l.held.Received.Before(l.now) {
			l.pace.issued(Incomplete, l.held.Received, l.held)
			l.report.err = l.held.lackingError()
		}
	}
	if config.Bootstrap != nil && (l.held == nil || l.held.expired(l.now)) {
		if l.held, err = newHolding(store.Entry{Pair: config.Bootstrap}, config); err != nil {
			return nil, fmt.Errorf("the bootstrap pair: %w", err)
		}
		l.held.shared = true
	}
	l.think()
	l.publish()
	return l, nil
}

func (l *loop) run(ctx context.Context) {
	defer l.stopAttempt()
	for ctx.Err() == nil {
		l.think()
		// A new certificate goes out before any further write to the store.
		l.publishCertificate()
		l.act(ctx)
		l.report.logDecision(l.publish())

		var results <-chan result
		if l.attempt != nil {
			results = l.attempt.result
		}
		select {
		case <-ctx.Done():
		case <-l.manager.wake:
		case <-l.clock.Alarm(l.nextAlarm()):
		case result := <-results:
			l.readClock()
			l.conclude(result)
		}
	}
}

func (l *loop) readClock() {
	now := l.clock.Now()
	if step := now.Sub(l.now); step < 0 {
		l.pace.shift(step)
		l.keeper.retryAt = time.Time{}
	}
	l.now = now
}

// think brings the facts up to date, and decides.
func (l *loop) think() {
	l.readClock()
	before := l.orders
	l.orders = l.manager.readOrders()
	if l.orders.renewals != before.renewals {
		l.forced = true
		l.pace.afterError, l.pace.afterAnswer, l.pace.repeatAt = time.Time{}, time.Time{}, time.Time{}
	}
	if l.orders.reconnect != before.reconnect {
		l.stopAttempt()
		l.pace.apiErrors, l.pace.afterError = 0, time.Time{}
	}
	l.wanted, l.hasClient = l.orders.wanted, l.orders.clientFor != nil
	l.rejected = l.held != nil && l.held.Pair == l.orders.rejected
	l.resumable = l.pendingFits() && l.pending.filed && !l.pending.shelved
	l.decision = decide(l.facts, l.now)
}

func (l *loop) act(ctx context.Context) {
	switch l.decision.state {
	case Requesting:
		l.startAttempt(ctx)
	case Throttled:
		// An answer for the previous names may beat what is in hand, so a running attempt goes on.
	case Idle:
		l.stopAttempt()
		l.report.err = nil
		if l.pending != nil {
			l.pending.shelved = true
		}
	default:
		l.stopAttempt()
	}
	l.save()
}

func (l *loop) save() {
	var wanted *store.Pending
	if l.pending != nil && !l.pending.shelved {
		wanted = l.pending.Pending
	}
	l.report.stored(l.keeper.flush(wanted, l.now))
}

func (l *loop) nextAlarm() (next time.Time) {
	candidates := []time.Time{l.decision.until, l.keeper.retryAt}
	if l.held != nil {
		candidates = append(candidates, l.held.Pair.Leaf.NotAfter, l.held.Pair.Leaf.NotBefore.Add(-clockSkew))
		// An expired certificate is valid again if a wrong clock is set back.
		if l.held.expired(l.now) {
			candidates = append(candidates, l.now.Add(wallclock.Slice))
		}
	}
	for _, at := range candidates {
		if at.After(l.now) && (next.IsZero() || at.Before(next)) {
			next = at
		}
	}
	return next
}
