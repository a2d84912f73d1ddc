package approver

import (
	"context"
	"time"
)

const (
	// Most waits end within moments. One that lasts this long has its reason written on the request.
	noteAfter = 10 * time.Second
	// maxNotes keeps a node from driving writes by changing its status.
	maxNotes = 3
)

// act judges a request, and starts what the verdict calls for.
func (l *loop) act(ctx context.Context, r *request) {
	answers := r.answers
	r.answers = nil
	v := l.policy.judge(r.claim, l.cluster, answers)
	if v.action == wait && r.overQuota {
		v = quotaVerdict()
	}
	switch {
	case v.action == wait:
		l.report(r, v)
		l.keepWaiting(ctx, r, v)
	case v.action == approve && answers == nil && l.needsLookup(r):
		l.lookups.add(r)
	case l.config.DryRun || v.action == deny && l.config.NeverDeny:
		r.phase = settled
		l.report(r, v)
	case v.action == pinKey:
		l.startPinning(ctx, r, v)
	default:
		l.startVerdict(ctx, r, v)
	}
}

func (l *loop) keepWaiting(ctx context.Context, r *request, v *verdict) {
	needsNote := !l.config.DryRun && r.notes < maxNotes && r.note != v.text() && len(l.backlog.byNode[r.node]) <= manyRequests
	noteAt := r.reportedAt.Add(noteAfter)
	switch {
	case needsNote && !time.Now().Before(noteAt):
		r.notes++
		l.startVerdict(ctx, r, v)
	case v.reason == lookupFailed || v.reason == lookupMismatch:
		// DNS sends no event when a record changes.
		l.backlog.backOff(r, 0)
	case needsNote:
		l.backlog.wakeAt(r, noteAt)
	}
}

// report logs and counts a verdict, unless it repeats the request's last one.
func (l *loop) report(r *request, v *verdict) {
	if r.reported == v.cause {
		return
	}
	r.reported, r.reportedAt = v.cause, time.Now()
	l.stats.count(r, v)
	log := l.config.Logger.With("request", r.object.Name, "node", r.node, "reason", string(v.reason), "detail", v.message)
	switch {
	case v.action == wait:
		log.Info("waiting")
	case v.action == deny && r.phase == settled:
		log.Warn("would deny")
	case v.action == deny:
		log.Warn("denied")
	case v.action == pinKey && r.phase == settled:
		log.Info("would pin and approve")
	case v.action == pinKey:
		log.Info("pinned")
	case r.phase == settled:
		log.Info("would approve")
	default:
		log.Info("approved")
	}
}
