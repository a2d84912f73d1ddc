package manager

import (
	"slices"
	"time"

	"github.com/certrotor/certrotor/internal/names"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/jitter"
)

// A decisionInput is all that a decision rests on, besides the time.
type decisionInput struct {
	current *certificate
	// wanted is nil without a template.
	wanted names.Set
	// loaded means that the store has been read.
	loaded    bool
	hasClient bool
	forced    bool
	rejected  bool
	// resumable means that a request for the wanted names may be waiting in the cluster.
	resumable bool
	// lastAsked is the names of the latest request, in this run or an earlier one.
	lastAsked names.Set
	backoff   backoff
}

// A decision is to request now, or to wait: until a time if it has one, else for an event.
type decision struct {
	state  State
	reason Reason
	until  time.Time
}

func decide(f decisionInput, now time.Time) decision {
	reason := f.need(now)
	switch {
	case !f.loaded:
		return decision{state: Loading, reason: reason}
	case f.wanted == nil:
		if reason == "" {
			return decision{NoTemplate, reason, f.current.due}
		}
		return decision{state: NoTemplate, reason: reason}
	case reason == "":
		return decision{Idle, reason, f.current.due}
	case !f.hasClient:
		return decision{state: NoClient, reason: reason}
	}
	if until := f.backoff.retryAt(reason, f.wanted); now.Before(until) {
		return decision{BackingOff, reason, until}
	}
	if until := f.backoff.nextChange(); f.isChange() && now.Before(until) {
		return decision{Throttled, reason, until}
	}
	return decision{state: Requesting, reason: reason}
}

func (f decisionInput) need(now time.Time) Reason {
	switch c := f.current; {
	case c == nil:
		return Missing
	case c.expired(now):
		return Expired
	case startsInFuture(c.leaf, now):
		return NotYetValid
	case c.shared:
		return Bootstrapped
	case f.rejected:
		return Rejected
	case c.outdated || f.wanted != nil && !c.wasRequested(f.wanted):
		return Changed
	case f.forced:
		return Forced
	case !now.Before(c.due):
		return Due
	case len(c.lacking) > 0:
		return Incomplete
	case f.resumable:
		return Resumed
	}
	return ""
}

// isChange reports whether a request now would be for other names than the last.
func (f decisionInput) isChange() bool {
	return f.lastAsked != nil && !slices.Equal(f.lastAsked, f.wanted)
}

const (
	changeBurst      = 10
	changeInterval   = time.Minute
	leastRotationGap = time.Minute
)

// A backoff keeps a Manager from flooding the API.
type backoff struct {
	apiErrors, refusals retry.Counter

	// A failure holds back requests for the same names; other names are news.
	failedNames names.Set
	afterError  time.Time
	afterAnswer time.Time
	// retryAfter is the server's Retry-After, which holds back every request.
	retryAfter time.Time

	// A new certificate with a fault that it was meant to cure holds back those reasons alone.
	repeatReasons []Reason
	repeatAt      time.Time
	repeats       retry.Counter

	// nextRotation holds back a request that the time alone calls for.
	nextRotation time.Time
	// bucketFullAt is when the token bucket for changes is full again.
	bucketFullAt time.Time
}

func (p backoff) retryAt(reason Reason, wanted names.Set) time.Time {
	at := p.retryAfter
	if slices.Equal(wanted, p.failedNames) {
		at = later(at, later(p.afterError, p.afterAnswer))
	}
	if slices.Contains(p.repeatReasons, reason) {
		at = later(at, p.repeatAt)
	}
	if reason == Due || reason == Expired {
		at = later(at, p.nextRotation)
	}
	return at
}

func (p backoff) nextChange() time.Time {
	return p.bucketFullAt.Add(-(changeBurst - 1) * changeInterval)
}

func (p *backoff) changed(now time.Time) {
	p.bucketFullAt = later(p.bucketFullAt, now).Add(changeInterval)
}

func (p *backoff) apiFailed(asked names.Set, now time.Time, retryAfter time.Duration) {
	p.failedNames, p.afterAnswer = asked, time.Time{}
	p.afterError = now.Add(p.apiErrors.FailAfter(retryAfter))
	p.retryAfter = now.Add(retryAfter)
}

func (p *backoff) refused(asked names.Set, now time.Time, pace jitter.Backoff) {
	p.apiErrors.Reset()
	p.refusals.Backoff = pace
	p.failedNames, p.afterAnswer = asked, now.Add(p.refusals.Fail())
}

// issued follows a new certificate, which may have to be asked for again for repeatReasons.
func (p *backoff) issued(repeatReasons []Reason, now time.Time, current *certificate) {
	repeats := p.repeats
	*p = backoff{bucketFullAt: p.bucketFullAt}
	if len(repeatReasons) > 0 {
		p.repeats, p.repeats.Backoff = repeats, refusalBackoff(now, current)
		p.repeatReasons, p.repeatAt = repeatReasons, now.Add(p.repeats.Fail())
	}
}

// endBackoff leaves only the server's Retry-After and the throttle.
func (p *backoff) endBackoff() {
	p.afterError, p.afterAnswer, p.repeatAt = time.Time{}, time.Time{}, time.Time{}
}

// allowChange lets one change through the throttle.
func (p *backoff) allowChange(now time.Time) {
	p.bucketFullAt = earlier(p.bucketFullAt, now.Add((changeBurst-1)*changeInterval))
}

// shift moves every wait along with a clock that was set back. That can make
// current valid again, so no wait stays longer than the time it has left allows.
func (p *backoff) shift(step time.Duration, now time.Time, current *certificate) {
	for _, at := range []*time.Time{&p.afterError, &p.afterAnswer, &p.retryAfter, &p.repeatAt, &p.nextRotation, &p.bucketFullAt} {
		*at = at.Add(step)
	}
	limit := now.Add(refusalBackoff(now, current).Max)
	p.afterAnswer, p.repeatAt = earlier(p.afterAnswer, limit), earlier(p.repeatAt, limit)
}

func refusalBackoff(now time.Time, current *certificate) jitter.Backoff {
	if current == nil {
		return jitter.RefusalBackoff()
	}
	return jitter.RefusalBackoff().NearExpiry(current.leaf.NotAfter.Sub(now))
}

func earlier(a, b time.Time) time.Time { return slices.MinFunc([]time.Time{a, b}, time.Time.Compare) }
func later(a, b time.Time) time.Time   { return slices.MaxFunc([]time.Time{a, b}, time.Time.Compare) }
