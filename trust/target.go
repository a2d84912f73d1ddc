package trust

import (
	"context"
	"crypto/x509"
	"errors"
	"iter"
	"time"

	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/trust/internal/bundle"
)

// A target is a place that should hold the bundle.
type target interface {
	// Sync reads the target, and writes it if it is not right.
	Sync(ctx context.Context, b *bundle.Bundle) (bundle.Synced, error)
	// Changes yields whenever the target may have changed, with the error if it cannot be watched.
	Changes(ctx context.Context) iter.Seq[error]
}

// settle follows a change of a target. If another replica made it, this one
// is about to see the same change of the source, and should not undo it.
const settle = 200 * time.Millisecond

// A targetLoop keeps one target right, without regard to the others.
type targetLoop struct {
	tracker
	target  target
	changed latest.Wakeup
	// held is the content of the caBundles at the last sync that succeeded.
	held latest.Value[[][]*x509.Certificate]
}

func (t *targetLoop) watch(ctx context.Context) {
	warned := false
	for err := range t.target.Changes(ctx) {
		if err != nil && !warned {
			t.log.Warn("cannot watch the target; checking it at intervals", "error", err)
		}
		warned = err != nil
		t.changed.Send()
	}
}

func (t *targetLoop) run(ctx context.Context, bundles *latest.Value[bundle.Bundle]) {
	if _, err := bundles.Wait(ctx); err != nil {
		return
	}
	var schedule resync
	for ctx.Err() == nil {
		replaced, b := bundles.Changed(), bundles.Load()
		result, err := t.sync(ctx, b)
		if ctx.Err() != nil {
			return
		}
		var next pause
		if err != nil {
			next = schedule.failed(err, time.Now())
		} else {
			next = schedule.succeeded(b, result, time.Now())
		}
		if err == nil && next.hold > 0 {
			err = errContested
		}
		if newFault := t.record(result.Wrote, err); newFault {
			t.log.Warn("cannot keep the target right; trying again", "error", err)
		}
		t.await(ctx, next, replaced)
	}
}

func (t *targetLoop) sync(ctx context.Context, b *bundle.Bundle) (bundle.Synced, error) {
	ctx, cancel := context.WithTimeout(ctx, listwatch.RequestTimeout)
	defer cancel()
	result, err := t.target.Sync(ctx, b)
	if err != nil {
		return bundle.Synced{}, err
	}
	t.held.Store(&result.Held)
	if result.Wrote {
		t.log.Info("wrote the bundle", "cas", len(b.CAs))
	}
	return result, nil
}

func (t *targetLoop) await(ctx context.Context, next pause, replaced <-chan struct{}) {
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
		case <-t.changed:
			sleep(settle)
			return
		case <-replaced:
			return
		case <-ctx.Done():
			return
		}
	}
}

const (
	// A target is put right at once this many times in a row. After that, each repair is followed by a back-off.
	freeRepairs = 3
	// A repair that lasts this long ends the row.
	lastingRepair = 2 * time.Minute
)

var errContested = errors.New("something else keeps undoing the write; have the other writer, such as Helm, Argo CD or a CA injector, leave the bundle alone")

// A resync turns the results of one target's syncs into the time of the next. It does no I/O.
type resync struct {
	failures retry.Counter
	// repairs counts those in a row, and contested those beyond freeRepairs.
	repairs   int
	contested retry.Counter
	repaired  time.Time
	// synced and due are from the last sync that succeeded.
	synced *bundle.Bundle
	due    time.Time
}

// A pause is the wait for the next sync. A new bundle cuts all of it short.
type pause struct {
	// hold is how long to ignore changes of the target.
	hold time.Duration
	// until, unless zero, is when to sync even if nothing has changed.
	until time.Time
}

func (r *resync) failed(err error, now time.Time) pause {
	asked := retry.After(err)
	return pause{hold: asked, until: now.Add(r.failures.FailAfter(asked))}
}

// succeeded returns a pause with a hold if the target is contested.
func (r *resync) succeeded(b *bundle.Bundle, result bundle.Synced, now time.Time) pause {
	if b != r.synced || now.Sub(r.repaired) > lastingRepair {
		r.repairs = 0
		r.contested.Reset()
	}
	repair := result.Wrote && b == r.synced && (r.due.IsZero() || now.Before(r.due))
	r.failures.Reset()
	r.synced, r.due = b, result.Due
	if repair {
		r.repairs, r.repaired = r.repairs+1, now
		if r.repairs > freeRepairs {
			return pause{hold: r.contested.Fail(), until: now}
		}
	}
	return pause{until: result.Due}
}
