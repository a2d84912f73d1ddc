package manager

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"time"

	"github.com/certrotor/certrotor/internal/chain"
	"github.com/certrotor/certrotor/internal/names"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/keys"
	"github.com/certrotor/certrotor/store"
)

// The loop is the one goroutine that decides and acts. It owns every field here.
type loop struct {
	manager *Manager
	config  Config
	clock   wallclock.Clock
	now     time.Time

	// Either may be nil. The decisionInput holds the one that is in use.
	own, bootstrap *certificate

	inputs inputs
	decisionInput
	decision decision
	pending  *pending
	attempt  *attempt
	saver    saver
	report   report

	// replaced is the certificate of ours in whose place the store has another program's, or nil.
	replaced *certificate
	// lifetimeLimit is the one that an approver last named in a denial, or zero.
	lifetimeLimit time.Duration
}

// newLoop publishes what it finds in a local store.
func newLoop(m *Manager, config Config) (*loop, error) {
	l := &loop{manager: m, config: config, clock: wallclock.Clock{Source: config.Clock}}
	l.report = report{log: config.Logger, signer: config.Spec.SignerName, rotations: map[Reason]int{}, failures: map[Cause]int{}}
	l.now = l.clock.Now()
	if remote, ok := config.Store.(ContextStore); ok {
		l.saver = saver{store: remote, mustLoad: true}
	} else {
		l.saver = saver{store: withoutContext{config.Store}}
		stored, err := config.Store.Load()
		if err != nil {
			return nil, fmt.Errorf("load the stored certificate: %w", err)
		}
		if err := l.resume(stored); err != nil {
			return nil, err
		}
	}
	if config.Bootstrap != nil {
		bootstrap, err := newCertificate(store.Entry{Pair: config.Bootstrap}, config)
		if err != nil {
			return nil, fmt.Errorf("the bootstrap pair: %w", err)
		}
		l.bootstrap, bootstrap.shared = bootstrap, true
	}
	l.evaluate()
	l.publish()
	return l, nil
}

func (l *loop) run(ctx context.Context) {
	storeChanges, watchEnded := l.watchStore(ctx)
	defer l.drain(watchEnded)
	defer l.stopAttempt()
	defer l.manager.running.Store(false)
	// Timers stop during a suspend and ignore a step of the wall clock, so that is read at each tick.
	poll := time.NewTicker(cmp.Or(l.config.PollInterval, wallclock.Slice))
	defer poll.Stop()
	for ctx.Err() == nil {
		l.evaluate()
		if l.completeChain() {
			l.awaitSave(ctx)
			continue
		}
		l.publishCertificate()
		l.manager.running.Store(true)
		l.act(ctx)
		l.report.logDecision(l.publish())

		var results <-chan result
		if l.attempt != nil {
			results = l.attempt.result
		}
		select {
		case <-ctx.Done():
		case <-l.manager.wake:
		case <-l.nextAlarm():
		case <-poll.C:
			l.saver.shouldLoad = l.saver.shouldLoad || storeChanges == nil

		case <-storeChanges:
			l.saver.shouldLoad = true
		case <-l.saver.overdue():
		case <-l.saver.done():
			l.finishCall()
		case result := <-results:
			if result.err != nil && ctx.Err() != nil {
				l.endAttempt() // Being stopped is no failure.
				return
			}
			l.readClock()
			l.conclude(ctx, result)
		}
	}
}

func (l *loop) readClock() {
	now := l.clock.Now()
	if step := now.Sub(l.now); step < 0 {
		l.backoff.shift(step, now, l.own)
		l.saver.retryAt = time.Time{}
	}
	l.now = now
}

// evaluate brings the decisionInput up to date, and decides.
func (l *loop) evaluate() {
	l.readClock()
	before := l.inputs
	l.inputs = l.manager.readInputs()
	if l.inputs.renewals != before.renewals {
		l.forced = true
		l.backoff.endBackoff()
		l.backoff.allowChange(l.now)
	}
	if l.inputs.supersessions != before.supersessions && l.pending != nil {
		l.stopAttempt()
		l.pending.refused = true
		l.backoff.endBackoff()
	}
	if l.inputs.reconnect != before.reconnect {
		l.stopAttempt()
		l.backoff.apiErrors.Reset()
		l.backoff.afterError = time.Time{}
	}
	l.current = l.own
	if l.own == nil || l.own.expired(l.now) && l.bootstrap != nil && !l.bootstrap.expired(l.now) {
		l.current = l.bootstrap
	}
	l.wanted, l.hasClient = l.inputs.wanted, l.inputs.clientFor != nil
	l.rejected = l.current != nil && l.current.Pair == l.inputs.rejected || l.keyIsLost()
	l.recognize(l.pending)
	l.resumable = l.pending.fits(l.wanted) && l.pending.filed && !l.pending.superseded
	l.decision = decide(l.decisionInput, l.now)
}

// completeChain adds the intermediates that have become known since the certificate came, and reports whether there were any.
func (l *loop) completeChain() bool {
	if l.own == nil || l.own.shared {
		return false
	}
	entry := l.own.Entry
	if entry.Pair = chain.Complete(entry.Pair, l.inputs.cas, l.now); entry.Pair == l.own.Pair {
		return false
	}
	longer, err := newCertificate(entry, l.config)
	if err == nil {
		l.own, l.saver.unsaved = longer, &longer.Entry
	}
	return err == nil
}

func (l *loop) act(ctx context.Context) {
	switch l.decision.state {
	case Requesting:
		l.stopStaleAttempt()
		l.startAttempt(ctx)
	case Throttled:
		// An answer for the previous names may beat the current certificate, so a running attempt goes on.
	case Idle:
		l.stopAttempt()
		l.report.obsolete, l.lastAsked = true, l.wanted
		if l.pending != nil {
			l.pending.superseded = true
		}
	default:
		if l.attempt != nil && l.isChange() {
			l.lastAsked = names.Set{} // To take the attempt up again is a change too.
		}
		l.stopAttempt()
	}
	l.save()
}

// nextAlarm fires when the time alone changes a decision.
func (l *loop) nextAlarm() <-chan time.Time {
	candidates := []time.Time{l.decision.until, l.saver.retryAt}
	if c := l.current; c != nil {
		candidates = append(candidates, c.due, c.leaf.NotAfter, c.leaf.NotBefore.Add(-clockSkew))
	}
	if l.attempt != nil {
		candidates = append(candidates, l.attempt.started.Add(staleAfter))
	}
	candidates = slices.DeleteFunc(candidates, func(at time.Time) bool { return !at.After(l.now) })
	if len(candidates) == 0 {
		return nil
	}
	return time.After(slices.MinFunc(candidates, time.Time.Compare).Sub(l.clock.Now()))
}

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
		if s.RetryAt = l.decision.until; s.Err == nil && s.RetryAt.Equal(l.backoff.nextRotation) {
			s.Err = errClockAhead
		}
	}
	if l.current != nil {
		s.Certificate, s.RotateAt, s.GainedNoTime = l.current.leaf, l.current.due, l.current.GainedNoTime
		s.KeyUnchecked = l.config.Keys != nil && l.inputs.keyCheck.pair == nil && len(s.Rotations) == 0
	}
	if s.StoreErr == nil && l.replaced != nil && l.replaced == l.own {
		s.StoreErr = ErrSecondWriter
	}
	if p := l.pending; p != nil && !p.superseded && !p.refused {
		s.Request, s.Since = p.Name, p.Since
	}
	if last := l.manager.status.Load(); last == nil || !reflect.DeepEqual(*last, s) {
		l.manager.status.Store(new(s.clone()))
	}
	return s
}

// A keyCheck is whether the key of a pair could sign.
type keyCheck struct {
	pair *tls.Certificate
	err  error
}

// checkKeys follows the current key until ctx ends. It runs beside the loop, because a device can be slow.
func (m *Manager) checkKeys(ctx context.Context) {
	config := m.loop.config
	var backoff retry.Counter
	var fault retry.Fault
	for ctx.Err() == nil {
		changed, check := m.Changed(), keyCheck{pair: m.Current()}
		if check.pair != nil {
			check.err = keys.Check(check.pair.PrivateKey)
		}
		m.setInputs(func(in *inputs) { in.keyCheck = check })
		if fault.IsNew(check.err) {
			config.Logger.Error("the certificate's key cannot sign", "error", check.err)
		}
		wait := cmp.Or(config.PollInterval, wallclock.Slice)
		if check.err != nil {
			wait = backoff.Fail()
		} else {
			backoff.Reset()
		}
		select {
		case <-ctx.Done():
		case <-changed:
		case <-time.After(wait):
		}
	}
}

func (l *loop) keyErr() error {
	if l.current == nil || l.current.Pair != l.inputs.keyCheck.pair {
		return nil
	}
	return l.inputs.keyCheck.err
}

func (l *loop) keyIsLost() bool { return errors.Is(l.keyErr(), keys.ErrLost) }
