// Package simulate predicts the signing requests of nodes that join together. It
// takes every deadline and back-off from package jitter, as a manager does.
//
// The model counts one CSR for each rotation. Approval is instant, nothing is denied, and backdating is ignored.
// A try during an outage fails at once. Each node stops after its last generation, so the end of a chart with overlapping waves is too low.
// The tests compare it with 6,000 real managers under fake time.
package simulate

import (
	"crypto/x509"
	"encoding/binary"
	"errors"
	"fmt"
	"iter"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/certrotor/certrotor/jitter"
)

// Day is 24 hours.
const Day = 24 * time.Hour

// These limits keep a simulation to seconds.
const (
	maxNodes       = 100_000
	maxGenerations = 100
	maxSpan        = 100 * 366 * Day
	maxOutage      = 366 * Day
	// minLifetime is the API's floor for expirationSeconds.
	minLifetime = 10 * time.Minute
)

// A Scenario is a fleet and what happens to it. Times count from the moment at
// which every node gets its first certificate.
type Scenario struct {
	Nodes    int
	Lifetime time.Duration
	Window   jitter.Window
	// Generations is how often each node rotates.
	Generations int
	// RestartAt, unless zero, is when every node restarts.
	RestartAt time.Duration
	// The API is down from OutageAt, for OutageFor.
	OutageAt, OutageFor time.Duration
	// Seed picks the certificates and the random part of each back-off.
	Seed uint64
}

func (s Scenario) validate() error {
	span := s.Lifetime * time.Duration(s.Generations)
	switch {
	case s.Nodes < 1 || s.Nodes > maxNodes:
		return fmt.Errorf("--nodes is %d; give 1 to %d", s.Nodes, maxNodes)
	case s.Generations < 1 || s.Generations > maxGenerations:
		return fmt.Errorf("--generations is %d; give 1 to %d", s.Generations, maxGenerations)
	case s.Lifetime < minLifetime:
		return fmt.Errorf("--lifetime is %s; no request can ask for less than %s", FormatDuration(s.Lifetime), FormatDuration(minLifetime))
	case s.Lifetime > maxSpan/time.Duration(s.Generations):
		return fmt.Errorf("--lifetime times --generations is over %s; lower one of them", FormatDuration(maxSpan))
	case s.Window == jitter.Window{}:
		return fmt.Errorf("--threshold is 0; give the share of the lifetime that is left at a rotation, such as %v", jitter.DefaultWindow().Threshold)
	case s.RestartAt < 0 || s.RestartAt > span:
		return outsideSpan("--restart-at", span)
	case s.OutageAt < 0 || s.OutageAt > span:
		return outsideSpan("--outage-at", span)
	case s.OutageFor < 0 || s.OutageFor > maxOutage:
		return fmt.Errorf("--outage-for is %s; give 0 to %s", FormatDuration(s.OutageFor), FormatDuration(maxOutage))
	}
	return s.Window.Validate()
}

func outsideSpan(flag string, span time.Duration) error {
	return fmt.Errorf("%s is outside the simulation; give 0 to %s, or raise --generations", flag, FormatDuration(span))
}

func (s Scenario) outageEnd() time.Duration { return s.OutageAt + s.OutageFor }

func (s Scenario) isDown(at time.Duration) bool { return s.OutageAt <= at && at < s.outageEnd() }

// A Result is what the API sees after the nodes have joined. Each slice of
// hours starts at the join, and all have the same length.
type Result struct {
	Scenario    Scenario
	Generations []Generation
	// Requests counts the signing requests in each hour: one for each rotation.
	Requests []int
	// FailedTries counts the tries in each hour that the outage turned away.
	FailedTries []int
	// BusiestHour and BusiestMinute are the most signing requests in any period
	// of that length, wherever it starts: a burst keeps to no clock.
	BusiestHour, BusiestMinute int
	// Expired counts the certificates that ran out before their rotation.
	Expired int
	// peaks holds the most signing requests in any 60 minutes that start in each hour.
	peaks []int
}

// A Generation is one rotation of every node.
type Generation struct {
	First, Last time.Duration
	// PerHour is the mean from First to Last, over an hour at least.
	PerHour     float64
	BusiestHour int
}

// Run gives the same Result for the same Scenario. Its errors name the flags of "certrotor simulate".
func Run(s Scenario) (*Result, error) {
	if err := s.validate(); err != nil {
		return nil, err
	}
	result, api := &Result{Scenario: s}, newOutage(s)
	received := make([]time.Duration, s.Nodes)
	all := make([]time.Duration, 0, s.Nodes*s.Generations)
	for generation := range s.Generations {
		for node, since := range received {
			received[node] = api.getThrough(s.due(node, generation, since))
			if received[node] >= since+s.Lifetime {
				result.Expired++
			}
		}
		all = append(all, received...)
		result.Generations = append(result.Generations, summarize(all[len(all)-s.Nodes:]))
	}
	slices.Sort(all)
	hours := int(max(all[len(all)-1], s.RestartAt, s.outageEnd())/time.Hour + 1)
	result.Requests, result.peaks, result.FailedTries = make([]int, hours), make([]int, hours), api.failedTries(hours)
	for at, count := range bursts(all, time.Hour) {
		result.Requests[at/time.Hour]++
		result.peaks[at/time.Hour] = max(result.peaks[at/time.Hour], count)
	}
	result.BusiestHour, result.BusiestMinute = slices.Max(result.peaks), busiest(all, time.Minute)
	return result, nil
}

// due returns when a node first tries to replace the certificate that it received at a time.
func (s Scenario) due(node, generation int, received time.Duration) time.Duration {
	join := time.Unix(0, 0)
	// The deadline needs only the dates and bytes to hash, so nothing is signed.
	raw := binary.BigEndian.AppendUint64(make([]byte, 0, 16), s.Seed)
	raw = binary.BigEndian.AppendUint64(raw, uint64(node)<<32|uint64(generation))
	cert := x509.Certificate{Raw: raw, NotBefore: join.Add(received), NotAfter: join.Add(received + s.Lifetime)}
	due := s.Window.Due(&cert, cert.NotBefore).Sub(join)
	if received < s.RestartAt && s.RestartAt < due {
		// A node that starts works its deadline out again, from what it has stored.
		due = max(s.RestartAt, s.Window.Due(&cert, cert.NotBefore).Sub(join))
	}
	return due
}

// summarize sorts times.
func summarize(times []time.Duration) Generation {
	slices.Sort(times)
	first, last := times[0], times[len(times)-1]
	return Generation{first, last, float64(len(times)) / max(1, (last-first).Hours()), busiest(times, time.Hour)}
}

// busiest returns the most times in any period of that length.
func busiest(sorted []time.Duration, length time.Duration) (most int) {
	for _, count := range bursts(sorted, length) {
		most = max(most, count)
	}
	return most
}

// bursts yields each time, with the number of times in the period that starts with it.
func bursts(sorted []time.Duration, length time.Duration) iter.Seq2[time.Duration, int] {
	return func(yield func(time.Duration, int) bool) {
		end := 0
		for i, at := range sorted {
			for end < len(sorted) && sorted[end] < at+length {
				end++
			}
			if !yield(at, end-i) {
				return
			}
		}
	}
}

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

// ParseDuration is [time.ParseDuration] with days in front, as in 30d or 1d12h, and without a sign.
func ParseDuration(text string) (time.Duration, error) {
	days, rest, hasDays := strings.Cut(text, "d")
	if !hasDays {
		days, rest = "0", text
	} else if rest == "" {
		rest = "0"
	}
	asHours, daysErr := time.ParseDuration(days + "h")
	remainder, restErr := time.ParseDuration(rest)
	if daysErr != nil || restErr != nil || strings.Trim(days, "0123456789.") != "" || strings.ContainsAny(rest, "+-") ||
		asHours > (math.MaxInt64-remainder)/24 {
		return 0, errors.New("write a duration as 30d, 1d12h or 90m, below 292 years")
	}
	return 24*asHours + remainder, nil
}

// FormatDuration is the inverse of [ParseDuration].
func FormatDuration(d time.Duration) (text string) {
	if d <= 0 {
		return d.String()
	}
	for _, unit := range []struct {
		length time.Duration
		symbol string
	}{{Day, "d"}, {time.Hour, "h"}, {time.Minute, "m"}} {
		if d >= unit.length {
			text += fmt.Sprint(int64(d/unit.length), unit.symbol)
			d %= unit.length
		}
	}
	if d > 0 {
		text += d.String()
	}
	return text
}
