package manager_test

import (
	"crypto/ed25519"
	"errors"
	"testing"
	"time"

	certv1 "k8s.io/api/certificates/v1"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/jitter"
	"github.com/certrotor/certrotor/manager"
)

func TestRotatesInTheWindowWithANewKey(t *testing.T) {
	for name, test := range map[string]struct {
		window      jitter.Window
		least, most time.Duration
	}{
		"default": {jitter.Window{}, 21 * day, 27 * day},
		"early":   {jitter.Window{Threshold: 0.7, Spread: 0.1}, 6 * day, 12 * day},
	} {
		t.Run(name, func(t *testing.T) {
			inScene(t, func(s *scene) {
				s.config.Window = test.window
				s.start()
				for range 12 {
					old, due := s.Current().Leaf, s.Status().RotateAt
					<-s.Changed()
					if age := time.Since(old.NotBefore); age < test.least || age > test.most || !time.Now().Equal(due) {
						s.t.Fatalf("rotated after %v, and was due at %v", age, due)
					}
					if pass(0); pemfile.SameKey(old.PublicKey, s.Current().Leaf.PublicKey) {
						s.t.Fatal("the key was used again")
					}
				}
				if got := s.Status().Rotations; got[manager.Missing] != 1 || got[manager.Due] != 12 || len(s.callTimes()) != 26 {
					s.t.Errorf("rotations %v with %d API calls", got, len(s.callTimes()))
				}
			})
		})
	}
}

func TestRestartsDoNotMoveTheDeadline(t *testing.T) {
	for name, backdate := range map[string]time.Duration{"fresh": 0, "backdated": 10 * lifetime} {
		t.Run(name, func(t *testing.T) {
			inScene(t, func(s *scene) {
				s.set(func(c *fake.Config) { c.Backdate = backdate })
				s.start()
				due := s.Status().RotateAt
				for range 7 {
					pass(2 * day)
					if s.start(); !s.Status().RotateAt.Equal(due) {
						s.t.Fatalf("moved from %v to %v", due, s.Status().RotateAt)
					}
				}
				s.wantRequests(1)
			})
		})
	}
}

func TestKeyTypeAndLifetimeAreAskedFor(t *testing.T) {
	inScene(t, func(s *scene) {
		s.config.KeyType, s.config.Spec.Lifetime = csr.Ed25519, time.Hour
		s.start()
		leaf := s.wantServed("a.test").Leaf
		if _, ok := leaf.PublicKey.(ed25519.PublicKey); !ok || time.Until(leaf.NotAfter) != time.Hour {
			s.t.Errorf("a %T until %v", leaf.PublicKey, leaf.NotAfter)
		}
	})
}

func TestAnotherSignerOrUsageReplacesTheStoredCertificate(t *testing.T) {
	inScene(t, func(s *scene) {
		s.start()
		for i, usage := range []certv1.KeyUsage{certv1.UsageServerAuth, certv1.UsageClientAuth} {
			s.config.Spec = csr.Spec{SignerName: "example.com/other", Usages: []certv1.KeyUsage{usage}}
			s.start()
			s.wantRequests(2 + i)
			s.wantAllWell()
		}
	})
}

func TestRenew(t *testing.T) {
	inScene(t, func(s *scene) {
		s.start()
		s.set(manually)
		s.renew()
		s.renew() // The pending request counts for this one too.
		s.wantState(manager.Requesting, manager.Forced)
		s.start()
		s.wantState(manager.Requesting, manager.Resumed)
		s.approve()
		s.wantRequests(2)
		s.wantAllWell()
	})
}

func TestRenewCutsABackOffShort(t *testing.T) {
	inScene(t, func(s *scene) {
		s.set(denying)
		s.start()
		s.set(nil)
		s.renew()
		s.wantRequests(2)
		s.wantAllWell()
	})
}

func TestExpiredCertificateIsNotServed(t *testing.T) {
	inScene(t, func(s *scene) {
		s.start()
		s.ClearTemplate(errors.New("no address"))
		pass(lifetime - time.Second)
		s.wantServed("a.test")
		pass(time.Second)
		s.wantCurrent(nil)
		s.wantState(manager.NoTemplate, manager.Expired)
		s.wantRequests(1)
	})
}
