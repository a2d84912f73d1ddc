package trust

import (
	"errors"
	"time"

	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/trust/internal/bundle"
)

const (
	// A target is put right at once this many times in a row. After that, each repair is followed by a back-off.
	freeRepairs = 3
	// A repair that lasts this long ends the row.
	lastingRepair = 2 * time.Minute
)

var errContested = errors.New("something else keeps undoing the write; have the other writer, such as Helm, Argo CD or a CA injector, leave the bundle alone")

// A pace turns the results of one target's syncs into the time of the next. It does no I/O.
type pace struct {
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

func (p *pace) failed(err error, now time.Time) pause {
	asked := retry.After(err)
	return pause{hold: asked, until: now.Add(p.failures.FailAfter(asked))}
}

// succeeded returns a pause with a hold if the target is contested.
func (p *pace) succeeded(b *bundle.Bundle, result bundle.Synced, now time.Time) pause {
	if b != p.synced || now.Sub(p.repaired) > lastingRepair {
		p.repairs = 0
		p.contested.Reset()
	}
	repair := result.Wrote && b == p.synced && (p.due.IsZero() || now.Before(p.due))
	p.failures.Reset()
	p.synced, p.due = b, result.Due
	if repair {
		p.repairs, p.repaired = p.repairs+1, now
		if p.repairs > freeRepairs {
			return pause{hold: p.contested.Fail(), until: now}
		}
	}
	return pause{until: result.Due}
}
