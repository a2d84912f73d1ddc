package trust

import (
	"context"
	"time"

	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/wallclock"
)

// settle follows a change of a target. If another replica made it, this one
// is about to see the same change of the source, and should not undo it.
const settle = 200 * time.Millisecond

// An outlet keeps one target right, without regard to the others.
type outlet struct {
	tracker
	target  target
	changed latest.Wakeup
	// held is the content of the caBundles at the last sync that succeeded.
	held latest.Value[[]entries]
}

func (o *outlet) watch(ctx context.Context) {
	warned := false
	for err := range o.target.changes(ctx) {
		if err != nil && !warned {
			o.log.Warn("cannot watch the target; checking it at intervals", "error", err)
		}
		warned = err != nil
		o.changed.Send()
	}
}

func (o *outlet) keep(ctx context.Context, bundles *latest.Value[bundle]) {
	if _, err := bundles.Wait(ctx); err != nil {
		return
	}
	var pace pace
	for ctx.Err() == nil {
		replaced, b := bundles.Changed(), bundles.Load()
		result, err := o.sync(ctx, b)
		if ctx.Err() != nil {
			return
		}
		var next pause
		if now := time.Now(); err != nil {
			next = pace.failed(err, now)
		} else if next = pace.succeeded(b, result, now); next.hold > 0 {
			err = errContested
		}
		if o.record(result.wrote, err) {
			o.log.Warn("cannot keep the target right; trying again", "error", err)
		}
		o.await(ctx, next, replaced)
	}
}

func (o *outlet) sync(ctx context.Context, b *bundle) (outcome, error) {
	ctx, cancel := context.WithTimeout(ctx, listwatch.RequestTimeout)
	defer cancel()
	result, err := o.target.sync(ctx, b)
	if err != nil {
		return outcome{}, err
	}
	o.held.Store(&result.held)
	if result.wrote {
		o.log.Info("wrote the bundle", "cas", len(b.cas))
	}
	return result, nil
}

func (o *outlet) await(ctx context.Context, next pause, replaced <-chan struct{}) {
	sleep := func(d time.Duration) bool {
		select {
		case <-time.After(d):
			return true
		case <-replaced:
		case <-ctx.Done():
		}
		return false
	}
	var clock wallclock.Clock
	for waiting := sleep(next.hold); waiting; {
		select {
		case <-clock.Alarm(next.until):
			waiting = clock.Now().Before(next.until)
		case <-o.changed:
			sleep(settle)
			return
		case <-replaced:
			return
		case <-ctx.Done():
			return
		}
	}
}
