package approver

import (
	"cmp"
	"context"
	"errors"
	"sync"
)

// A loop is the state of one Run. One goroutine owns it. The others, which do
// all the I/O, hand their results to it with post.
type loop struct {
	*Approver
	changes chan func()
	helpers sync.WaitGroup

	cluster *inventory
	backlog *backlog
	// Each of these says why a source cannot be relied on, or is nil.
	nodesErr, requestsErr, serviceErr error

	writes  int
	lookups lookups
}

func newLoop(a *Approver) *loop {
	return &loop{
		Approver: a, changes: make(chan func()), cluster: newInventory(), backlog: newBacklog(),
		nodesErr: errListing("Nodes"), requestsErr: errListing("signing requests"),
		lookups: lookups{nodes: map[string]bool{}},
	}
}

func (l *loop) run(ctx context.Context) {
	defer l.helpers.Wait()
	if l.config.Services != nil {
		l.serviceErr = errors.New("still reading the API server's Service IP")
		l.helpers.Go(func() { l.followService(ctx) })
	}
	l.helpers.Go(func() { l.followNodes(ctx) })
	l.helpers.Go(func() { l.followRequests(ctx) })
	for wasReady := false; ctx.Err() == nil; {
		// An incomplete or outdated picture could hide the Node that owns a name.
		err := cmp.Or(l.nodesErr, l.requestsErr, l.serviceErr)
		l.ledger.setCluster(len(l.cluster.addresses), err)
		if err == nil {
			if !wasReady {
				l.config.Logger.Info("judging requests", "nodes", len(l.cluster.addresses), "pending", len(l.backlog.byName))
			}
			l.judgeQueued(ctx)
			l.startLookups(ctx)
		}
		wasReady = err == nil
		select {
		case change := <-l.changes:
			change()
		case now := <-l.backlog.alarm:
			l.backlog.wakeDue(now)
		case <-ctx.Done():
		}
	}
}

// post runs change on the loop's goroutine, unless ctx ends first.
func (l *loop) post(ctx context.Context, change func()) {
	select {
	case l.changes <- change:
	case <-ctx.Done():
	}
}

// judgeQueued stops while no write could start, so that a verdict never grows old in a queue.
func (l *loop) judgeQueued(ctx context.Context) {
	for l.writes < maxWrites {
		r := l.backlog.next()
		if r == nil {
			return
		}
		answers := r.answers
		r.answers = nil
		switch v := l.policy.judge(r.claim, l.cluster, answers); {
		case v.action == wait:
			l.report(r, v)
			// DNS sends no event when a record changes.
			if v.reason == lookupFailed || v.reason == lookupMismatch {
				l.backlog.backOff(r, 0)
			}
		case v.action == approve && answers == nil && l.needsLookup(r):
			l.lookups.add(r)
		case l.config.DryRun || v.action == deny && l.config.NeverDeny:
			r.phase = settled
			l.report(r, v)
		default:
			l.startWrite(ctx, r, v)
		}
	}
}

// report logs and counts a verdict, unless it repeats the request's last one.
func (l *loop) report(r *request, v *verdict) {
	if r.reported == v.cause {
		return
	}
	r.reported = v.cause
	l.ledger.count(r, v)
	log := l.config.Logger.With("request", r.object.Name, "node", r.node, "reason", string(v.reason), "detail", v.message)
	switch {
	case v.action == wait:
		log.Info("waiting")
	case v.action == approve && r.phase == settled:
		log.Info("would approve")
	case v.action == approve:
		log.Info("approved")
	case r.phase == settled:
		log.Warn("would deny")
	default:
		log.Warn("denied")
	}
}

func (l *loop) forget(r *request) {
	if r != nil && r.phase != gone {
		l.backlog.remove(r)
		l.ledger.close(r)
	}
}
