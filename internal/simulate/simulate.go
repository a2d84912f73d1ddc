package simulate

import (
	"crypto/x509"
	"encoding/binary"
	"iter"
	"slices"
	"time"
)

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
