package jitter_test

import (
	"crypto/x509"
	"math"
	"strconv"
	"testing"
	"time"

	"github.com/certrotor/certrotor/jitter"
)

const day = 24 * time.Hour

func issued() time.Time { return time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC) }

// certificate is valid from and to these times, counted from its issue.
func certificate(serial int, from, to time.Duration) *x509.Certificate {
	return &x509.Certificate{Raw: []byte(strconv.Itoa(serial)), NotBefore: issued().Add(from), NotAfter: issued().Add(to)}
}

func TestDeadlinesFillTheWindowEvenly(t *testing.T) {
	for window, firstDay := range map[jitter.Window]int{{}: 21, {Threshold: 0.4, Spread: 0.1}: 15, {Threshold: 0.8, Spread: 0.1}: 3} {
		perDay := map[int]int{}
		for serial := range 6000 {
			perDay[int(window.Due(certificate(serial, 0, 30*day), issued()).Sub(issued())/day)]++
		}
		for d := firstDay; d < firstDay+6; d++ {
			if len(perDay) != 6 || perDay[d] < 900 || perDay[d] > 1100 {
				t.Fatalf("%+v gives, by day: %v", window, perDay)
			}
		}
		start, end := window.Bounds(certificate(0, 0, 30*day))
		if start.Sub(issued()) != time.Duration(firstDay)*day || end.Sub(start) != 6*day {
			t.Errorf("%+v is from %v to %v", window, start, end)
		}
	}
}

func TestNoSpreadIsOnePoint(t *testing.T) {
	if got := (jitter.Window{Threshold: 0.5}).Due(certificate(1, 0, 30*day), time.Time{}).Sub(issued()); got != 15*day {
		t.Error(got)
	}
}

func TestNeverDueBeforeHalfOfTheTimeLeftOnArrival(t *testing.T) {
	for name, test := range map[string]struct{ from, to, want time.Duration }{
		"backdated":              {-5 * time.Minute, 30 * time.Second, 15 * time.Second},
		"cut to the CA's expiry": {-300 * day, 2 * day, day},
		"about to expire":        {-time.Hour, time.Second, time.Second},
	} {
		for serial := range 100 {
			if got := (jitter.Window{}).Due(certificate(serial, test.from, test.to), issued()).Sub(issued()); got != test.want {
				t.Fatalf("%s: due after %v, want %v", name, got, test.want)
			}
		}
	}
}

func TestUnknownOrImpossibleArrivalLeavesThePlainPoint(t *testing.T) {
	cert, window := certificate(1, 0, 30*day), jitter.DefaultWindow()
	for _, received := range []time.Time{{}, issued().Add(-day), issued().Add(31 * day)} {
		if got, want := window.Due(cert, received), window.Due(cert, issued()); !got.Equal(want) {
			t.Errorf("received at %v, it is due at %v, want %v", received, got, want)
		}
	}
}

func TestCertificateWithoutAnEnd(t *testing.T) {
	cert := certificate(1, 0, 0)
	cert.NotAfter = time.Date(9999, 12, 31, 23, 59, 59, 0, time.UTC)
	if year := (jitter.Window{}).Due(cert, issued()).Year(); year < 7600 || year > 9210 {
		t.Errorf("due in %d", year)
	}
}

func TestValidate(t *testing.T) {
	for _, window := range []jitter.Window{{}, {Threshold: 0.5}, {Threshold: 0.5, Spread: 0.49}} {
		if err := window.Validate(); err != nil {
			t.Error(err)
		}
	}
	for _, window := range []jitter.Window{
		{Spread: 0.1}, {Threshold: 0.1, Spread: 0.1}, {Threshold: 0.9, Spread: 0.1}, {Threshold: 0.2, Spread: -0.1},
		{Threshold: 20, Spread: 10}, {Threshold: math.NaN()}, {Threshold: 0.2, Spread: math.NaN()},
	} {
		if window.Validate() == nil {
			t.Errorf("%+v is accepted", window)
		}
	}
}
