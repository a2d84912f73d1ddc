package manager

import (
	"slices"
	"time"

	"github.com/certrotor/certrotor/internal/names"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/jitter"
)

const (
	changeBurst      = 10
	changeInterval   = time.Minute
	leastRotationGap = time.Minute
)

// pace keeps a Manager from flooding the API.
type pace struct {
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
	// changesPaid is when the budget for changes is whole again.
	changesPaid time.Time
}

func (p pace) retryAt(reason Reason, wanted names.Set) time.Time {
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

func (p pace) nextChange() time.Time { return p.changesPaid.Add(-(changeBurst - 1) * changeInterval) }

func (p *pace) changed(now time.Time) { p.changesPaid = later(p.changesPaid, now).Add(changeInterval) }

func (p *pace) apiFailed(asked names.Set, now time.Time, retryAfter time.Duration) {
	p.failedNames, p.afterAnswer = asked, time.Time{}
	p.afterError = now.Add(p.apiErrors.FailAfter(retryAfter))
	p.retryAfter = now.Add(retryAfter)
}

func (p *pace) refused(asked names.Set, now time.Time, current *certificate) {
	p.apiErrors.Reset()
	p.refusals.Backoff = refusalBackoff(now, current)
	p.failedNames, p.afterAnswer = asked, now.Add(p.refusals.Fail())
}

// issued follows a new certificate, which may have to be asked for again for repeatReasons.
func (p *pace) issued(repeatReasons []Reason, now time.Time, current *certificate) {
	repeats := p.repeats
	*p = pace{changesPaid: p.changesPaid}
	if len(repeatReasons) > 0 {
		p.repeats, p.repeats.Backoff = repeats, refusalBackoff(now, current)
		p.repeatReasons, p.repeatAt = repeatReasons, now.Add(p.repeats.Fail())
	}
}

// endBackoff leaves only the server's Retry-After and the throttle.
func (p *pace) endBackoff() {
	p.afterError, p.afterAnswer, p.repeatAt = time.Time{}, time.Time{}, time.Time{}
}

// allowChange lets one change through the throttle.
func (p *pace) allowChange(now time.Time) {
	p.changesPaid = earlier(p.changesPaid, now.Add((changeBurst-1)*changeInterval))
}

// shift moves every wait along with a clock that was set back. That can make
// current valid again, so no wait stays longer than the time it has left allows.
func (p *pace) shift(step time.Duration, now time.Time, current *certificate) {
	for _, at := range []*time.Time{&p.afterError, &p.afterAnswer, &p.retryAfter, &p.repeatAt, &p.nextRotation, &p.changesPaid} {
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
