package manager_test

import (
	"crypto/x509"
	"slices"
	"testing"
	"time"

	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/manager"
)

func leavingOut(name string) func(*fake.Config) {
	return signing(func(c *x509.Certificate) {
		c.DNSNames = slices.DeleteFunc(c.DNSNames, func(has string) bool { return has == name })
	})
}

func TestAnswerThatLacksANameIsUsedReportedAndRetried(t *testing.T) {
	inScene(t, func(s *scene) {
		s.config.Template = new(hosts("a.test", "b.test"))
		s.set(leavingOut("b.test"))
		s.start()
		s.wantServed("a.test")
		pass(6 * time.Hour)
		s.wantState(manager.BackingOff, manager.Incomplete)
		s.wantCause("left out DNS:b.test")
		wantBackOff(s.t, s.requestTimes(), 10*time.Second, 30*time.Minute)
		s.set(nil)
		pass(30 * time.Minute)
		s.wantServed("a.test", "b.test")
		s.wantAllWell()
	})
}

func TestRestartIsNoReasonToAskForALackingName(t *testing.T) {
	inScene(t, func(s *scene) {
		s.config.Template = new(hosts("a.test", "b.test"))
		s.set(leavingOut("b.test"))
		for range 5 {
			s.start()
			pass(0)
		}
		s.wantRequests(1)
		s.wantCause("left out DNS:b.test")
	})
}

func TestAnswerThatLacksANameWaitsUntilTheBetterCertificateRunsOut(t *testing.T) {
	inScene(t, func(s *scene) {
		s.config.Template = new(hosts("a.test", "b.test"))
		s.start()
		complete := s.Current()
		s.set(leavingOut("b.test"))
		pass(lifetime - 2*time.Minute)
		s.wantCurrent(complete)
		s.wantCause("so the present certificate stays")
		<-s.Changed()
		s.wantServed("a.test")
		if !time.Now().Before(complete.Leaf.NotAfter) {
			s.t.Error("there was a gap")
		}
	})
}
