package manager_test

import (
	"context"
	"crypto/tls"
	"errors"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/manager"
)

var errUnauthorized = errors.New("the API answers 401")

func TestClientAuthenticatesWithTheCurrentCertificateUnlessItIsUnusable(t *testing.T) {
	inScene(t, func(s *scene) {
		var offered []*tls.Certificate
		s.config.Client = nil
		s.config.ClientFor = func(current *tls.Certificate) (csr.Client, error) {
			offered = append(offered, current)
			return s.cluster.CSRs(), nil
		}
		s.start()
		first := s.Current()
		s.renew()
		s.SetRejected(s.Current(), errUnauthorized)
		pass(0)
		s.stop()
		pass(lifetime)
		s.start()
		if want := []*tls.Certificate{nil, first, nil, nil}; !slices.Equal(offered, want) {
			s.t.Errorf("ClientFor got %v, want %v", offered, want)
		}
	})
}

func TestMissingCredentialsAreReportedAndRetried(t *testing.T) {
	inScene(t, func(s *scene) {
		arrival := time.Now().Add(time.Hour)
		s.config.Client = nil
		s.config.ClientFor = func(*tls.Certificate) (csr.Client, error) {
			if time.Now().Before(arrival) {
				return nil, errors.New("no usable credentials")
			}
			return s.cluster.CSRs(), nil
		}
		s.start()
		s.wantCause("no usable credentials")
		pass(time.Hour + 30*time.Second)
		s.wantAllWell()
	})
}

func TestPassingRejectionDestroysNothing(t *testing.T) {
	inScene(t, func(s *scene) {
		s.start()
		good := s.Current()
		s.set(failing(errRefused))
		s.SetRejected(good, errUnauthorized)
		pass(time.Minute)
		s.wantState(manager.BackingOff, manager.Rejected)
		s.wantCause("401")
		s.SetRejected(good, nil)
		s.set(nil)
		pass(time.Hour)
		s.wantCurrent(good)
		s.wantRequests(1)
		s.wantAllWell()
	})
}

func TestLateRejectionOfAnOldCertificateIsIgnored(t *testing.T) {
	inScene(t, func(s *scene) {
		s.start()
		old := s.Current()
		s.renew()
		s.SetRejected(old, errUnauthorized)
		pass(time.Hour)
		s.wantRequests(2)
		s.wantAllWell()
	})
}

func TestRejectionOfEveryCertificateIsNoHotLoop(t *testing.T) {
	for name, signer := range map[string]func(*fake.Config){"complete": nil, "lacking a name": leavingOut("b.test")} {
		t.Run(name, func(t *testing.T) {
			inScene(t, func(s *scene) {
				s.config.Template = new(hosts("a.test", "b.test"))
				s.set(signer)
				s.start()
				for range 600 {
					s.SetRejected(s.Current(), errUnauthorized)
					pass(time.Second)
				}
				s.wantState(manager.BackingOff, manager.Rejected)
				s.wantRequestsBetween(5, 8)
			})
		})
	}
}

func TestClientDoesNotAuthenticateAsAnEarlierSubject(t *testing.T) {
	inScene(t, func(s *scene) {
		var offered []bool
		s.config.Client = nil
		s.config.ClientFor = func(current *tls.Certificate) (csr.Client, error) {
			offered = append(offered, current != nil)
			return s.cluster.CSRs(), nil
		}
		s.start()
		s.ask("b.test")
		s.config.Template.Subject.CommonName = "system:node:node-2"
		s.must(s.SetTemplate(*s.config.Template))
		if !slices.Equal(offered, []bool{false, true, false}) {
			s.t.Errorf("a certificate was offered: %v", offered)
		}
	})
}

func TestSupersedeReplacesOnlyAPendingRequest(t *testing.T) {
	inScene(t, func(s *scene) {
		s.set(manually)
		s.start()
		s.Supersede()
		pass(0)
		s.approve()
		s.Supersede()
		pass(time.Hour)
		s.wantRequests(2)
		s.wantAllWell()
	})
}

func TestOnlyTheCredentialsThatFiledACSRResumeIt(t *testing.T) {
	for name, c := range map[string]struct {
		user, group string
		restart     bool
		requests    int
	}{
		"the same": {"first", "a", true, 1}, "another user": {"second", "a", true, 2}, "another group": {"first", "b", true, 2},
		"the same, running": {"first", "a", false, 1}, "another user, running": {"second", "a", false, 2},
	} {
		t.Run(name, func(t *testing.T) {
			inScene(t, func(s *scene) {
				var client atomic.Pointer[fake.CSRClient]
				client.Store(s.cluster.CSRsAs("first", "a"))
				s.config.Client, s.config.ClientFor = nil, func(*tls.Certificate) (csr.Client, error) { return client.Load(), nil }
				s.set(manually)
				s.start()
				client.Store(s.cluster.CSRsAs(c.user, c.group))
				if c.restart {
					s.stop()
					s.start()
				} else {
					pass(20 * time.Minute)
				}
				s.wantRequests(c.requests)
				s.approve()
				s.wantAllWell()
			})
		})
	}
}

func TestACSRIsResumedWhereDryRunsAreRefused(t *testing.T) {
	inScene(t, func(s *scene) {
		s.set(manually)
		s.start()
		s.stop()
		s.config.Client = noDryRuns{s.cluster.CSRs()}
		s.start()
		s.approve()
		s.wantAllWell()
		s.wantRequests(1)
	})
}

type noDryRuns struct{ csr.Client }

func (c noDryRuns) Create(ctx context.Context, request *certv1.CertificateSigningRequest, options metav1.CreateOptions) (*certv1.CertificateSigningRequest, error) {
	if len(options.DryRun) > 0 {
		return nil, apierrors.NewBadRequest("a webhook does not support dry run")
	}
	return c.Client.Create(ctx, request, options)
}
