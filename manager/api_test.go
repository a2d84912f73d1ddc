package manager_test

import (
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/manager"
)

// wantBackOff checks that the gaps between times start at least and rise to most.
func wantBackOff(t *testing.T, times []time.Time, least, most time.Duration) {
	t.Helper()
	gaps := map[time.Duration]bool{}
	var gap time.Duration
	for i := 1; i < len(times); i++ {
		if gap = times[i].Sub(times[i-1]); gap < least || gap > most || i == 1 && gap > least*5/4 {
			t.Fatalf("wait %d is %v", i, gap)
		}
		gaps[gap] = true
	}
	if gap < most/2 || len(gaps) < len(times)*9/10-1 {
		t.Fatalf("the last wait is %v, and %d of %d differ", gap, len(gaps), len(times)-1)
	}
}

func TestAPIErrorsBackOffFromOneSecondToThirty(t *testing.T) {
	inScene(t, func(s *scene) {
		s.set(failing(errRefused))
		s.start()
		pass(10 * time.Minute)
		wantBackOff(s.t, s.callTimes(), time.Second, 30*time.Second)
		s.wantState(manager.BackingOff, manager.Missing)
		if got := s.log.Count("connection refused"); got != 1 {
			s.t.Errorf("logged %d times", got)
		}
		s.set(nil)
		pass(time.Until(s.Status().RetryAt))
		s.wantAllWell()
	})
}

func TestAPIErrorEndsWhenTheRequestIsSeen(t *testing.T) {
	inScene(t, func(s *scene) {
		s.set(failing(errRefused))
		s.start()
		s.set(manually)
		pass(2 * time.Second)
		if got := s.Status(); got.Stage != csr.AwaitingApproval || got.Err != nil {
			s.t.Error(got)
		}
	})
}

func TestNewClientIsTriedAtOnceWithTheSameRequest(t *testing.T) {
	inScene(t, func(s *scene) {
		s.set(failing(fake.ErrLostReply))
		s.start()
		pass(time.Minute)
		s.set(nil)
		s.SetClient(s.cluster.CSRsAs("someone-else"))
		pass(0)
		s.wantRequests(1)
		s.wantAllWell()
	})
}

func TestRetryAfterHoldsBackEveryRequest(t *testing.T) {
	inScene(t, func(s *scene) {
		s.set(failing(apierrors.NewTooManyRequests("busy", 90)))
		s.start()
		s.set(nil)
		s.ask("b.test")
		s.renew()
		pass(89 * time.Second)
		s.wantRequests(0)
		pass(time.Second)
		s.wantServed("b.test")
	})
}

func TestSilentConnectionIsGivenUp(t *testing.T) {
	inScene(t, func(s *scene) {
		s.set(failing(fake.ErrSilence))
		s.start()
		s.set(nil)
		pass(32 * time.Second)
		s.wantAllWell()
	})
}

func TestClosedAndExpiredWatchesAreNoFailure(t *testing.T) {
	inScene(t, func(s *scene) {
		s.set(manually)
		s.start()
		for _, end := range []func(){s.cluster.CloseWatches, s.cluster.ExpireWatches} {
			pass(time.Minute)
			end()
		}
		pass(time.Minute)
		s.approve()
		s.wantAllWell()
		if failures := s.Status().Failures; len(failures) > 0 {
			s.t.Error(failures)
		}
	})
}

func TestDeletedRequestIsMadeAgainWithinSeconds(t *testing.T) {
	inScene(t, func(s *scene) {
		s.set(manually)
		s.start()
		name := s.Status().Request
		// The cluster's cleaner does this every day.
		for range 10 {
			pass(day)
			s.must(s.cluster.Delete(name))
			s.wantCause("was deleted")
			pass(2 * time.Second)
			s.wantRequests(1)
		}
		s.must(s.cluster.Approve(name))
		s.wantAllWell()
	})
}
