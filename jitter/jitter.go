// Package jitter is the arithmetic of rotation: when a certificate is due, and
// how long to wait after a failure. It does no I/O and reads no clock.
package jitter

import (
	"crypto/sha256"
	"crypto/x509"
	"encoding/binary"
	"fmt"
	"slices"
	"time"
)

// A Window is the part of a certificate's lifetime in which it falls due.
// The zero Window means [DefaultWindow].
type Window struct {
	// Threshold is the share of the lifetime that remains at the window's middle.
	Threshold float64
	// Spread is the share of the lifetime from the window's middle to either end.
	Spread float64
}

// DefaultWindow is 20% of the lifetime left, give or take 10% of the lifetime:
// day 24 ±3 of a certificate that lasts 30 days.
func DefaultWindow() Window { return Window{Threshold: 0.2, Spread: 0.1} }

func (w Window) orDefault() Window {
	if w == (Window{}) {
		return DefaultWindow()
	}
	return w
}

// Validate reports an error unless the whole window lies inside the lifetime.
func (w Window) Validate() error {
	w = w.orDefault()
	if w.Spread >= 0 && w.Threshold-w.Spread > 0 && w.Threshold+w.Spread < 1 {
		return nil
	}
	return fmt.Errorf("threshold %v with spread %v is not inside a certificate's lifetime: "+
		"keep 0 <= spread < threshold and threshold + spread < 1", w.Threshold, w.Spread)
}

// Bounds returns the start and the end of the window in cert's lifetime.
func (w Window) Bounds(cert *x509.Certificate) (start, end time.Time) {
	return between(cert.NotBefore, cert.NotAfter, w.share(0)), between(cert.NotBefore, cert.NotAfter, w.share(1))
}

// Due returns the time at which to replace cert. A hash of the certificate
// picks the point in the window, so it is uniform across certificates and no
// restart can move it.
//
// A certificate that was backdated, or cut to its CA's expiry, can be past that
// point on arrival. So it is never due before half of the time that it had left
// when it was received, nor within a second. A point in the first half of the
// lifetime lowers that half to its own share. Pass the zero time if the moment
// of arrival is unknown.
func (w Window) Due(cert *x509.Certificate, received time.Time) time.Time {
	sum := sha256.Sum256(cert.Raw)
	share := w.share(float64(binary.BigEndian.Uint64(sum[:])>>11) / (1 << 53))
	due := between(cert.NotBefore, cert.NotAfter, share)
	if received.IsZero() || !received.Before(cert.NotAfter) {
		return due
	}
	earliest := between(received, cert.NotAfter, min(share, 0.5))
	return slices.MaxFunc([]time.Time{due, earliest, received.Add(time.Second).UTC()}, time.Time.Compare)
}

// share maps a position from 0 to 1 in the window to a share of the lifetime.
func (w Window) share(position float64) float64 {
	w = w.orDefault()
	return 1 - w.Threshold - w.Spread + 2*w.Spread*position
}

// between counts in milliseconds because a Duration ends at 292 years, and
// certificates that last until the year 9999 exist.
func between(from, to time.Time, share float64) time.Time {
	span := float64(to.UnixMilli() - from.UnixMilli())
	return time.UnixMilli(from.UnixMilli() + int64(span*share+0.5)).UTC()
}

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
