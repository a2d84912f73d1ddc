package manager_test

import (
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/manager"
)

func signing(edit func(*x509.Certificate)) func(*fake.Config) {
	return func(c *fake.Config) { c.Edit = edit }
}

func (s *scene) requestTimes() (times []time.Time) {
	for _, request := range s.cluster.Requests() {
		times = append(times, request.CreationTimestamp.Time)
	}
	slices.SortFunc(times, time.Time.Compare)
	return times
}

// badAnswers are filed under what the status says of them.
func badAnswers() map[string]func(*x509.Certificate) {
	return map[string]func(*x509.Certificate){
		"for our key":      func(c *x509.Certificate) { c.PublicKey = testpki.NewKey().Public() },
		"it expired":       func(c *x509.Certificate) { c.NotAfter = c.NotBefore.Add(-time.Hour) },
		"not valid before": func(c *x509.Certificate) { c.NotBefore = c.NotBefore.Add(20 * time.Minute) },
		"server auth":      func(c *x509.Certificate) { c.ExtKeyUsage = []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth} },
		"the usages":       func(c *x509.Certificate) { c.KeyUsage = x509.KeyUsageCRLSign },
	}
}

func TestBadAnswerNeverReplacesAGoodCertificate(t *testing.T) {
	for cause, edit := range badAnswers() {
		t.Run(cause, func(t *testing.T) {
			inScene(t, func(s *scene) {
				s.start()
				good := s.Current()
				s.set(signing(edit))
				s.renew()
				pass(40 * time.Second)
				s.wantCurrent(good)
				s.wantCause(cause)
				s.wantRequests(4)
				if s.disk.state().Current.Pair != good || s.Status().Failures[manager.Cause(csr.BadAnswer)] != 3 {
					s.t.Errorf("it was stored, or miscounted: %v", s.Status().Failures)
				}
				s.set(nil)
				pass(time.Minute)
				s.wantAllWell()
			})
		})
	}
}

func TestHarmlessOdditiesAreAccepted(t *testing.T) {
	for name, edit := range map[string]func(*x509.Certificate){
		"a clock a little ahead": func(c *x509.Certificate) { c.NotBefore = c.NotBefore.Add(4 * time.Minute) },
		"no usages":              func(c *x509.Certificate) { c.KeyUsage, c.ExtKeyUsage = 0, nil },
		"any usage":              func(c *x509.Certificate) { c.ExtKeyUsage = []x509.ExtKeyUsage{x509.ExtKeyUsageAny} },
		"an extra name":          func(c *x509.Certificate) { c.DNSNames = append(c.DNSNames, "extra.test") },
		"upper case":             func(c *x509.Certificate) { c.DNSNames = []string{"A.TEST"} },
		"another subject":        func(c *x509.Certificate) { c.Subject = pkix.Name{CommonName: "other"} },
		"no end":                 func(c *x509.Certificate) { c.NotAfter = time.Date(9999, 12, 31, 23, 59, 59, 0, time.UTC) },
	} {
		t.Run(name, func(t *testing.T) {
			inScene(t, func(s *scene) {
				s.set(signing(edit))
				for range 2 {
					s.start()
					pass(day)
				}
				s.wantRequests(1)
				s.wantAllWell()
			})
		})
	}
}

func TestDenialsBackOffFromTenSecondsToHalfAnHour(t *testing.T) {
	inScene(t, func(s *scene) {
		s.set(denying)
		s.start()
		pass(12 * time.Hour)
		wantBackOff(s.t, s.requestTimes(), 10*time.Second, 30*time.Minute)
		s.wantCause("denied by the cluster's policy")
		if ended, ok := errors.AsType[*csr.Error](s.Status().Err); !ok || ended.Outcome != csr.Denied {
			s.t.Errorf("the error is %v", s.Status().Err)
		}
	})
}

func TestTriesComeCloserAsExpiryNears(t *testing.T) {
	inScene(t, func(s *scene) {
		s.set(func(c *fake.Config) { c.Lifetime = day })
		s.start()
		s.set(denying)
		pass(day - 20*time.Second)
		s.set(nil)
		pass(19 * time.Second)
		s.wantAllWell()
	})
}

func TestBackdatedShortCertificateIsNoHotLoop(t *testing.T) {
	inScene(t, func(s *scene) {
		s.set(func(c *fake.Config) { c.Backdate, c.Lifetime = 5*time.Minute, 30*time.Second })
		s.start()
		pass(time.Minute)
		s.wantRequests(5)
		s.wantAllWell()
	})
}

func TestCertificateCutToItsCAsExpiryIsNoHotLoop(t *testing.T) {
	inScene(t, func(s *scene) {
		end := time.Now().Add(time.Hour)
		s.set(func(c *fake.Config) {
			c.Backdate, c.Edit = day, func(c *x509.Certificate) { c.NotAfter = end }
		})
		s.start()
		pass(time.Hour - time.Minute)
		s.wantRequests(6) // The time that is left halves with each.
		pass(time.Hour)
		s.wantRequestsBetween(12, 45)
	})
}
