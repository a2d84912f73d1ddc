package manager_test

import (
	"crypto"
	"testing"
	"time"

	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/store"
)

func TestOneRequestThroughRestartsLostRepliesAndDaysOfWaiting(t *testing.T) {
	inScene(t, func(s *scene) {
		s.set(func(c *fake.Config) { manually(c); failing(fake.ErrLostReply)(c) })
		s.start()
		since := s.Status().Since
		pass(time.Hour)
		s.set(manually)
		for range 5 {
			s.start()
			pass(day)
		}
		if got := s.Status().Since; !got.Equal(since) {
			s.t.Errorf("waiting since %v, want %v", got, since)
		}
		s.approve()
		s.wantRequests(1)
		s.wantAllWell()
	})
}

func TestKeyIsStoredBeforeTheRequestLeaves(t *testing.T) {
	inScene(t, func(s *scene) {
		s.set(func(c *fake.Config) {
			c.Fault = func(call fake.Call) error {
				if call.Verb == "create" && s.disk.state().Pending == nil {
					s.t.Error("the store has no pending key")
				}
				return nil
			}
		})
		s.disk.pendingDelay = time.Second
		s.start()
		pass(time.Minute)
		s.wantRequests(1)
	})
}

func TestAnswerThatCameWhileDownIsFetched(t *testing.T) {
	inScene(t, func(s *scene) {
		s.set(manually)
		s.start()
		s.stop()
		s.approve()
		// As in an agent, the template comes after the start.
		s.config.Template = nil
		s.start()
		s.ask("a.test")
		s.wantRequests(1)
		s.wantAllWell()
	})
}

func TestCrashLoopAfterADenialAddsNoRequest(t *testing.T) {
	inScene(t, func(s *scene) {
		s.set(denying)
		for range 20 {
			s.start()
			pass(5 * time.Second)
		}
		s.wantRequests(1)
	})
}

func TestPendingKeyThatWasAlreadyUsedIsDropped(t *testing.T) {
	inScene(t, func(s *scene) {
		s.start()
		s.stop()
		name := s.cluster.Requests()[0].Name
		s.must(s.cluster.Delete(name))
		s.must(s.disk.SavePending(&store.Pending{Key: s.Current().PrivateKey.(crypto.Signer), Name: name}))
		s.start()
		s.wantRequests(0)
		s.wantAllWell()
	})
}

func TestUnstorableCertificateIsServedAndTheWriteRetried(t *testing.T) {
	inScene(t, func(s *scene) {
		s.disk.noSave.Store(true)
		s.disk.noPending.Store(true)
		s.start()
		pass(time.Hour)
		s.wantServed("a.test")
		s.wantCause("no space left")
		if got := s.Status().Failures[manager.StoreError]; got < 140 || got > 190 || s.log.Count("no space left") != 1 {
			s.t.Errorf("%d failed writes in an hour, logged %d times", got, s.log.Count("no space left"))
		}
		s.disk.noSave.Store(false)
		s.disk.noPending.Store(false)
		pass(30 * time.Second)
		s.wantRequests(1)
		s.wantAllWell()
	})
}

func TestUnstoredCertificateIsFetchedAgainAfterARestart(t *testing.T) {
	inScene(t, func(s *scene) {
		s.start()
		s.disk.noSave.Store(true)
		s.renew()
		unstored := s.Current()
		pass(time.Minute)
		s.disk.noSave.Store(false)
		s.start()
		s.wantCurrent(unstored)
		s.wantRequests(2)
		s.wantAllWell()
	})
}

func TestPendingKeyIsStoredOnceTheDiskWorks(t *testing.T) {
	inScene(t, func(s *scene) {
		s.set(manually)
		s.disk.noPending.Store(true)
		s.start()
		s.disk.noPending.Store(false)
		pass(2 * time.Second)
		s.start()
		s.wantRequests(1)
	})
}
