package manager

import (
	"slices"
	"time"

	"github.com/certrotor/certrotor/internal/chance"
	"github.com/certrotor/certrotor/internal/names"
	"github.com/certrotor/certrotor/jitter"
)

const (
	changeBurst    = 10
	changeInterval = time.Minute
)

// pace keeps a Manager from flooding the API.
type pace struct {
	apiErrors, refusals int

	// A failure holds back requests for the same names; other names are news.
	failedNames names.Set
	afterError  time.Time
	afterAnswer time.Time
	// retryAfter is the server's own wish, and holds back every request.
	retryAfter time.Time

	// A new certificate with a fault that it was meant to cure holds back those reasons alone.
	doubts   []Reason
	repeatAt time.Time
	repeats  int

	// changesPaid is when the budget for changes is whole again.
	changesPaid time.Time
}

func (p pace) retryAt(reason Reason, wanted names.Set) time.Time {
	at := p.retryAfter
	if slices.Equal(wanted, p.failedNames) {
		at = later(at, later(p.afterError, p.afterAnswer))
	}
	if slices.Contains(p.doubts, reason) {
		at = later(at, p.repeatAt)
	}
	return at
}

func (p pace) nextChange() time.Time { return p.changesPaid.Add(-(changeBurst - 1) * changeInterval) }

func (p *pace) changed(now time.Time) { p.changesPaid = later(p.changesPaid, now).Add(changeInterval) }

func (p *pace) apiFailed(asked names.Set, now time.Time, retryAfter time.Duration) {
	p.apiErrors++
	p.failedNames, p.afterAnswer = asked, time.Time{}
	p.afterError = now.Add(jitter.APIBackoff().Delay(p.apiErrors, chance.Fraction()))
	p.retryAfter = now.Add(retryAfter)
}

func (p *pace) refused(asked names.Set, now time.Time, held *holding) {
	p.apiErrors = 0
	p.refusals++
	p.failedNames, p.afterAnswer = asked, now.Add(refusalDelay(p.refusals, now, held))
}

// issued follows a new certificate. The doubts are the reasons for which it may have to be asked for again.
func (p *pace) issued(doubts []Reason, now time.Time, held *holding) {
	repeats := p.repeats + 1
	*p = pace{changesPaid: p.changesPaid}
	if len(doubts) > 0 {
		p.doubts, p.repeats, p.repeatAt = doubts, repeats, now.Add(refusalDelay(repeats, now, held))
	}
}

// shift moves every wait along with a clock that was set back. That can bring
// held back to life, so no wait stays longer than the time it has left allows.
func (p *pace) shift(step time.Duration, now time.Time, held *holding) {
	for _, at := range []*time.Time{&p.afterError, &p.afterAnswer, &p.retryAfter, &p.repeatAt, &p.changesPaid} {
		*at = at.Add(step)
	}
	p.afterAnswer = earlier(p.afterAnswer, now.Add(refusalDelay(p.refusals, now, held)))
	p.repeatAt = earlier(p.repeatAt, now.Add(refusalDelay(p.repeats, now, held)))
}

func refusalDelay(failures int, now time.Time, held *holding) time.Duration {
	backoff := jitter.RefusalBackoff()
	if held != nil {
		backoff = backoff.NearExpiry(held.Pair.Leaf.NotAfter.Sub(now))
	}
	return backoff.Delay(failures, chance.Fraction())
}

func earlier(a, b time.Time) time.Time { return slices.MinFunc([]time.Time{a, b}, time.Time.Compare) }
func later(a, b time.Time) time.Time   { return slices.MaxFunc([]time.Time{a, b}, time.Time.Compare) }
