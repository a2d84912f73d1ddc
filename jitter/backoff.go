package jitter

import "time"

// A Backoff is a delay that doubles with each failure in a row, from Min to Max.
type Backoff struct {
	Min, Max time.Duration
}

// APIBackoff follows an error of the API or the network: 1 s to 30 s.
func APIBackoff() Backoff { return Backoff{Min: time.Second, Max: 30 * time.Second} }

// RefusalBackoff follows a denial or a bad answer: 10 s to 30 minutes. It is
// slower than [APIBackoff] because each try leaves an object in the cluster.
func RefusalBackoff() Backoff { return Backoff{Min: 10 * time.Second, Max: 30 * time.Minute} }

// Delay returns the wait after the given number of failures in a row. The longest
// wait starts a quarter above Min, and doubles. The random number, from 0 to 1 as
// from rand.Float64, picks a wait between half of that and all of it, so that
// clients which failed together drift apart. The result stays between Min and Max.
func (b Backoff) Delay(failures int, random float64) time.Duration {
	limit, longest := max(b.Min, b.Max), b.Min+b.Min/4
	for ; failures > 1 && longest > 0 && longest < limit; failures-- {
		longest *= 2
	}
	longest = min(longest, limit)
	shortest := max(b.Min, longest/2)
	return shortest + time.Duration(random*float64(longest-shortest))
}

// NearExpiry lowers Max to a quarter of the time that a certificate has left,
// so that tries come closer together as expiry nears. Past expiry, left is
// negative and Max rises again, so a node that is refused for good stays quiet.
func (b Backoff) NearExpiry(left time.Duration) Backoff {
	b.Max = min(b.Max, max(b.Min/4*5, left.Abs()/4))
	return b
}
