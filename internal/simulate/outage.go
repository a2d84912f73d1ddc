package simulate

import (
	"math"
	"math/rand/v2"
	"time"

	"github.com/certrotor/certrotor/jitter"
)

// An outage turns tries away at once, and counts them by the hour.
type outage struct {
	Scenario
	backoff jitter.Backoff
	random  *rand.Rand
	tries   []int
	// Following each try of a long outage would take minutes. So whole hours at
	// the longest back-off are counted by their mean, and steady holds the change
	// in the number of nodes for which that is done.
	steady    []int
	meanDelay time.Duration
}

func newOutage(s Scenario) *outage {
	hours, backoff := s.outageEnd()/time.Hour+1, jitter.APIBackoff()
	return &outage{
		Scenario: s, backoff: backoff, random: rand.New(rand.NewPCG(s.Seed, 0)),
		tries: make([]int, hours), steady: make([]int, hours), meanDelay: backoff.Delay(math.MaxInt, 0.5),
	}
}

// getThrough returns when a node that starts to try at a time succeeds.
func (o *outage) getThrough(at time.Duration) time.Duration {
	for failures := 1; o.isDown(at); failures++ {
		o.tries[at/time.Hour]++
		next := at + o.backoff.Delay(failures, o.random.Float64())
		if next/time.Hour > at/time.Hour && o.backoff.Delay(failures, 0.5) == o.meanDelay {
			next = o.skipSteadyHours(at, next)
		}
		if at < o.RestartAt && o.RestartAt < next {
			// A back-off is not stored, so a node that starts tries at once.
			next, failures = o.RestartAt, 0
		}
		at = next
	}
	return at
}

// skipSteadyHours moves the first try of an hour on to the hour of the restart, or of the outage's end.
func (o *outage) skipSteadyHours(last, next time.Duration) time.Duration {
	event := o.outageEnd()
	if last < o.RestartAt {
		event = min(event, o.RestartAt)
	}
	from, to := next/time.Hour, event/time.Hour
	if to <= from {
		return next
	}
	o.steady[from]++
	o.steady[to]--
	return next + (to-from)*time.Hour
}

func (o *outage) failedTries(hours int) []int {
	all, nodes := make([]int, hours), 0
	for hour, tries := range o.tries {
		nodes += o.steady[hour]
		all[hour] = tries + int(math.Round(float64(nodes)*float64(time.Hour)/float64(o.meanDelay)))
	}
	return all
}
