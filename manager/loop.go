package manager

import (
	"context"
	"time"

	"github.com/certrotor/certrotor/internal/names"
	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/store"
)

// The loop is the one goroutine that decides and acts. It owns every field here.
type loop struct {
	manager *Manager
	config  Config
	clock   wallclock.Clock
	now     time.Time

	// Either may be nil. The facts hold the one that is in use.
	own, bootstrap *holding

	orders orders
	facts
	decision decision
	pending  *pending
	attempt  *attempt
	keeper   keeper
	report   report
}

func (l *loop) run(ctx context.Context) {
	defer l.stopAttempt()
	inspections, stop := l.inspections()
	defer stop()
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
		case <-inspections:
			l.inspectStore()
		case result := <-results:
			if result.err != nil && ctx.Err() != nil {
				l.endAttempt() // Being stopped is no failure.
				return
			}
			l.readClock()
			l.conclude(result)
		}
	}
}

func (l *loop) readClock() {
	now := l.clock.Now()
	if step := now.Sub(l.now); step < 0 {
		l.pace.shift(step, now, l.own)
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
	if l.held = l.own; l.own == nil || l.own.expired(l.now) && l.bootstrap != nil && !l.bootstrap.expired(l.now) {
		l.held = l.bootstrap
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
		l.report.moot, l.lastAsked = true, l.wanted
		if l.pending != nil {
			l.pending.shelved = true
		}
	default:
		if l.attempt != nil && l.isChange() {
			l.lastAsked = names.Set{} // To take the attempt up again is a change too.
		}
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
		candidates = append(candidates, l.held.due, l.held.Pair.Leaf.NotAfter, l.held.Pair.Leaf.NotBefore.Add(-clockSkew))
		// An expired certificate is valid again if a wrong clock is set back.
		if l.own != nil && l.own.expired(l.now) || l.held.expired(l.now) {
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
