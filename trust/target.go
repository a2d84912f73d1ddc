package trust

import (
	"context"
	"errors"
	"iter"
	"time"

	"github.com/certrotor/certrotor/internal/chance"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/jitter"
)

// A target is a place that should hold the bundle.
type target interface {
	// sync reads the target, and writes it if it is not right.
	sync(ctx context.Context, b *bundle) (outcome, error)
	// changes yields whenever the target may have changed, with the error if it cannot be watched.
	changes(ctx context.Context) iter.Seq[error]
}

// An outcome describes a target that is right.
type outcome struct {
	wrote bool
	// due, unless zero, is when an overlap ends.
	due time.Time
	// held is the content of each caBundle.
	held []entries
}

const (
	// A target is put right at once this many times in a row. After that, each repair is followed by a back-off.
	freeRepairs = 3
	// A repair that lasts this long ends the row.
	lastingRepair = 2 * time.Minute
)

var errContested = errors.New("something else keeps undoing the write; have the other writer, such as Helm, Argo CD or a CA injector, leave the bundle alone")

// A pace turns the results of one target's syncs into the time of the next. It does no I/O.
type pace struct {
	failures, repairs int
	repaired          time.Time
	// synced and due are from the last sync that succeeded.
	synced *bundle
	due    time.Time
}

// A pause is the wait for the next sync. A new bundle cuts all of it short.
type pause struct {
	// hold is how long to ignore changes of the target.
	hold time.Duration
	// until, unless zero, is when to sync even if nothing has changed.
	until time.Time
}

func (p *pace) failed(err error, now time.Time) pause {
	p.failures++
	return pause{hold: listwatch.RetryAfter(err), until: now.Add(backoff(p.failures))}
}

// succeeded returns a pause with a hold if the target is contested.
func (p *pace) succeeded(b *bundle, result outcome, now time.Time) pause {
	if b != p.synced || now.Sub(p.repaired) > lastingRepair {
		p.repairs = 0
	}
	repair := result.wrote && b == p.synced && (p.due.IsZero() || now.Before(p.due))
	p.failures, p.synced, p.due = 0, b, result.due
	if repair {
		p.repairs, p.repaired = p.repairs+1, now
		if p.repairs > freeRepairs {
			return pause{hold: backoff(p.repairs - freeRepairs), until: now}
		}
	}
	return pause{until: result.due}
}

func backoff(failures int) time.Duration {
	return jitter.APIBackoff().Delay(failures, chance.Fraction())
}
