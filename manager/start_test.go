package manager_test

import (
	"context"
	"crypto/tls"
	"errors"
	"io/fs"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/jitter"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/store"
)

type loadStub struct {
	store.Memory
	damage, err error
}

func (l *loadStub) Load() (store.State, error) { return store.State{Damage: l.damage}, l.err }

func TestNewRefusesABadConfig(t *testing.T) {
	for want, edit := range map[string]func(*manager.Config){
		"signer name":       func(c *manager.Config) { c.Spec.SignerName = "" },
		"key type":          func(c *manager.Config) { c.KeyType = "dsa" },
		"threshold":         func(c *manager.Config) { c.Window = jitter.Window{Threshold: 1.5} },
		"template is empty": func(c *manager.Config) { c.Template = new(csr.Template) },
		"bootstrap pair":    func(c *manager.Config) { c.Bootstrap = new(tls.Certificate) },
		"permission denied": func(c *manager.Config) { c.Store = &loadStub{err: fs.ErrPermission} },
		"not both": func(c *manager.Config) {
			c.Client, c.ClientFor = fake.New(fake.Config{}).CSRs(), func(*tls.Certificate) (csr.Client, error) { return nil, nil }
		},
	} {
		config := manager.Config{Spec: serving()}
		edit(&config)
		if _, err := manager.New(config); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}

func TestFirstCertificateCostsTwoCalls(t *testing.T) {
	inScene(t, func(s *scene) {
		s.start()
		s.wantServed("a.test")
		s.wantAllWell()
		pass(20 * day)
		if got := len(s.callTimes()); got != 2 {
			s.t.Errorf("%d API calls", got)
		}
	})
}

func TestStoredCertificateIsServedBeforeRunAndWithoutTheAPI(t *testing.T) {
	inScene(t, func(s *scene) {
		s.start()
		stored := s.Current()
		s.stop()
		s.set(failing(errRefused))
		pass(28 * day)
		if testpki.Must(manager.New(s.config)).Current() != stored {
			s.t.Fatal("New does not offer the stored certificate")
		}
		s.start()
		s.wantCurrent(stored)
		s.wantCause("connection refused")
		s.set(nil)
		pass(30 * time.Second)
		s.wantRequests(2)
		s.wantAllWell()
	})
}

func TestBootstrapPairIsReplacedAtTheFirstChanceAndNeverStored(t *testing.T) {
	inScene(t, func(s *scene) {
		shared := testpki.NewCA("ca").Leaf().TLS
		s.config.Bootstrap = &tls.Certificate{Certificate: shared.Certificate, PrivateKey: shared.PrivateKey}
		s.set(manually)
		s.start()
		s.wantCurrent(shared)
		s.wantState(manager.Requesting, manager.Bootstrapped)
		if s.disk.state().Current != nil {
			s.t.Error("the bootstrap pair was stored")
		}
		s.approve()
		s.start()
		s.wantServed("a.test")
		s.wantRequests(1)
	})
}

func TestBootstrapPairStandsInForAnExpiredCertificate(t *testing.T) {
	inScene(t, func(s *scene) {
		s.config.Bootstrap = testpki.NewCA("ca").Leaf(testpki.Valid(0, 100*day)).TLS
		s.set(func(c *fake.Config) { c.Lifetime = time.Hour })
		s.start()
		s.set(manually)
		pass(time.Hour)
		s.wantCurrent(s.config.Bootstrap)
		s.start()
		s.wantCurrent(s.config.Bootstrap)
		s.approve()
		s.wantServed("a.test")
		s.wantRequests(2)
	})
}

func TestClientCanComeLater(t *testing.T) {
	inScene(t, func(s *scene) {
		s.config.Client = nil
		s.start()
		s.wantState(manager.NoClient, manager.Missing)
		s.wantCause("waiting for an API client")
		s.SetClient(s.cluster.CSRs())
		synctest.Wait()
		s.wantServed("a.test")
	})
}

func TestWithoutATemplateItAsksForNothingAndSaysWhy(t *testing.T) {
	inScene(t, func(s *scene) {
		s.config.Template = nil
		s.start()
		s.ClearTemplate(errors.New("the Node has no address"))
		pass(day)
		s.wantState(manager.NoTemplate, manager.Missing)
		s.wantCause("the Node has no address")
		s.wantRequests(0)
		s.ask("a.test")
		s.wantServed("a.test")
	})
}

func TestDamageInTheStoreIsReported(t *testing.T) {
	inScene(t, func(s *scene) {
		damage := errors.New("current.pem is cut short")
		s.config.Store = &loadStub{damage: damage}
		s.start()
		s.wantServed("a.test")
		if got := s.Status(); !errors.Is(got.Damage, damage) || got.Failures[manager.DamagedStore] != 1 || s.log.Count("cut short") != 1 {
			s.t.Errorf("the status is %+v", got)
		}
	})
}

func TestRunsOnceAndStopsWithoutAFailure(t *testing.T) {
	inScene(t, func(s *scene) {
		s.set(manually)
		s.start()
		if err := s.Run(context.Background()); err == nil {
			s.t.Error("a second Run was let in")
		}
		s.stop()
		if failures := s.Status().Failures; len(failures) > 0 || s.disk.state().Pending == nil {
			s.t.Errorf("failures %v, or the pending key is gone", failures)
		}
	})
}
