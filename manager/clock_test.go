package manager_test

import (
	"testing"
	"time"

	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/manager"
)

func TestOverdueRotationStartsWithinAMinuteOfASuspend(t *testing.T) {
	inScene(t, func(s *scene) {
		clock := new(steppedClock)
		s.config.Clock, s.config.PollInterval = clock, 0
		s.set(func(c *fake.Config) { c.Clock = clock })
		s.start()
		clock.step(28 * day)
		pass(time.Minute)
		s.wantRequests(2)
		s.wantAllWell()
	})
}

func TestAClockThatRunsAheadRotatesAtMostOnceAMinute(t *testing.T) {
	inScene(t, func(s *scene) {
		clock := new(steppedClock)
		clock.step(lifetime - 5*time.Second)
		s.config.Clock = clock
		s.start()
		pass(time.Hour)
		s.wantRequestsBetween(30, 61)
	})
}

func TestWrongClockDestroysNothing(t *testing.T) {
	for reason, step := range map[manager.Reason]time.Duration{manager.Expired: 365 * day, manager.NotYetValid: -365 * day} {
		t.Run(string(reason), func(t *testing.T) {
			inScene(t, func(s *scene) {
				clock := new(steppedClock)
				s.config.Clock, s.config.PollInterval = clock, 0
				s.start()
				good := s.Current()
				clock.step(step)
				pass(time.Hour)
				s.wantState(manager.BackingOff, reason)
				s.wantCause("check this host's clock")
				s.wantRequestsBetween(2, 12)
				clock.step(-step)
				pass(time.Minute)
				s.wantCurrent(good)
				s.wantAllWell()
			})
		})
	}
}

func TestClockSetBackDoesNotStretchABackOff(t *testing.T) {
	inScene(t, func(s *scene) {
		clock := new(steppedClock)
		s.config.Clock, s.config.PollInterval = clock, 0
		s.set(denying)
		s.start()
		s.set(func(c *fake.Config) { c.Clock = clock })
		clock.step(-day)
		pass(time.Minute)
		s.wantServed("a.test")
	})
}

func TestBackOffUnderAWrongClockDoesNotOutlastTheCertificate(t *testing.T) {
	inScene(t, func(s *scene) {
		clock := new(steppedClock)
		s.config.Clock, s.config.PollInterval = clock, 0
		s.start()
		s.set(denying)
		clock.step(2 * lifetime)
		pass(2 * time.Hour)
		s.renew() // A wait of 24 minutes or more starts now.
		clock.step(s.Status().Certificate.NotAfter.Add(-5 * time.Minute).Sub(clock.Now()))
		s.set(func(c *fake.Config) { c.Clock = clock })
		pass(3 * time.Minute)
		s.wantAllWell()
	})
}
