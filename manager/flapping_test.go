package manager_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/manager"
)

// spendChanges makes the ten changes that are acted on at once, and ends with a.test.
func (s *scene) spendChanges() {
	for i := range 9 {
		name := fmt.Sprintf("h%d.test", i)
		s.ask(name)
		s.wantServed(name)
	}
	s.ask("a.test")
	s.wantServed("a.test")
}

func TestFlappingCostsOneRequestAMinute(t *testing.T) {
	inScene(t, func(s *scene) {
		s.start()
		s.spendChanges()
		s.ask("b.test")
		s.wantState(manager.Throttled, manager.Changed)
		s.wantCause("change too often")
		for i := range 600 {
			s.ask(fmt.Sprintf("flap%d.test", i%7))
			pass(time.Second)
		}
		s.wantRequestsBetween(11+9, 11+10)
		s.ask("settled.test")
		pass(time.Minute)
		s.wantServed("settled.test")

		pass(10 * time.Minute)
		s.spendChanges()
	})
}

func TestFlappingBeforeApprovalIsOneRequestAndFewCalls(t *testing.T) {
	for name, away := range map[string]func(*scene){
		"back to the served name": func(s *scene) { s.ask("a.test") },
		"to no name":              func(s *scene) { s.ClearTemplate(nil) },
	} {
		t.Run(name, func(t *testing.T) {
			inScene(t, func(s *scene) {
				s.start()
				s.set(manually)
				for range 300 {
					s.ask("b.test")
					pass(time.Second)
					away(s)
					pass(time.Second)
				}
				s.wantRequests(2)
				// Ten changes at once and one a minute, each with a create, a list, a dry run and a watch.
				if got := len(s.callTimes()); got > 2+(10+10)*4 {
					s.t.Errorf("%d API calls", got)
				}
				s.ask("b.test")
				pass(time.Minute)
				s.approve()
				s.wantServed("b.test")
			})
		})
	}
}

func TestLateAnswerForEarlierNamesNeverTakesAWantedOneAway(t *testing.T) {
	inScene(t, func(s *scene) {
		s.start()
		s.spendChanges()
		pass(time.Minute)
		s.set(func(c *fake.Config) { c.Delay = time.Second })
		s.ask("b.test")
		s.ask("a.test", "c.test")
		pass(30 * time.Second)
		s.wantServed("a.test")
		if got := s.Status(); got.State != manager.Throttled || got.Request != "" {
			s.t.Errorf("%s, with request %q", got, got.Request)
		}
		pass(31 * time.Second)
		s.wantServed("a.test", "c.test")
		s.wantRequests(13)
	})
}

func TestRenewOverridesTheThrottleOnce(t *testing.T) {
	inScene(t, func(s *scene) {
		s.start()
		s.spendChanges()
		s.ask("b.test")
		s.renew()
		s.wantServed("b.test")
		s.ask("c.test")
		s.wantState(manager.Throttled, manager.Changed)
	})
}
