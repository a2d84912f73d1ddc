package fleet_test

import (
	"context"
	"path/filepath"
	"strings"
	"testing"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/cluster/fleet"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

func TestARolloverTakesOneRequestForEachCertificate(t *testing.T) {
	for _, intermediate := range []bool{false, true} {
		onSite(t, 3, func(s *site) {
			s.configure(fake.Config{Decide: fake.ApproveAll, Intermediate: intermediate})
			old, bundle := cas(s.CABundle()), s.AddCA()
			next := cas(bundle)
			s.wantUnmet(fleet.Gates{Trusts: next}, 3)
			s.publish(s.CABundle())
			s.wantUnmet(fleet.Gates{Trusts: cas(s.CABundle()), IssuedBy: old}, 0)
			s.SwitchCA()
			s.wantUnmet(fleet.Gates{IssuedBy: next}, 3)
			s.wantRenew(next, "map[renewed:3] 0 <nil>")
			s.wantRenew(next, "map[] 0 <nil>")
			s.wantUnmet(fleet.Gates{IssuedBy: next}, 0)
			s.wantUnmet(fleet.Gates{IssuedBy: old}, 3)
			s.RetireCAs()
			s.publish(bundle)
			s.wantUnmet(fleet.Gates{Trusts: old}, 3)
			s.hosts[0].boot()
			s.pass(time.Hour)
			s.wantWorst(fleet.Healthy, "")
			s.wantRequests(12)
		})
	}
}

func TestAnOldSignerStopsTheRunAndNothingLoops(t *testing.T) {
	onSite(t, 3, func(s *site) {
		s.wantRenew(cas(s.AddCA()), "map[wrong CA:1] 2 the signer does not use that CA")
		for _, h := range s.hosts {
			h.boot()
		}
		s.pass(time.Hour)
		s.wantRequests(6 + 2)
	})
}

func TestDenialsStopTheRun(t *testing.T) {
	onSite(t, 3, func(s *site) {
		s.configure(fake.Config{Decide: fake.DenyAll})
		s.wantRenew(nil, "map[failed:1] 2 renewals have failed")
		s.configure(fake.Config{Decide: fake.ApproveAll})
		s.pass(30 * time.Minute)
		s.wantRenew(nil, "map[renewed:2] 0 <nil>")
	})
}

func TestABusyAPIServerOnlySlowsTheRun(t *testing.T) {
	onSite(t, 2, func(s *site) {
		busyUntil := time.Now().Add(time.Minute)
		s.configure(fake.Config{Decide: fake.ApproveAll, Fault: func(fake.Call) error {
			if time.Now().Before(busyUntil) {
				return apierrors.NewTooManyRequests("busy", 7)
			}
			return nil
		}})
		s.wantRenew(nil, "map[renewed:2] 0 <nil>")
	})
}

func TestNodesThatFallSilentStopTheRun(t *testing.T) {
	onSite(t, 5, func(s *site) {
		for _, h := range s.hosts {
			h.stop()
		}
		s.wantRenew(nil, "map[unconfirmed:3] 2 the nodes do not answer")
		s.wantRenew(nil, "map[unconfirmed:5] 0 some nodes have not confirmed")
	})
}

func TestANodeThatConfirmsLateStillCounts(t *testing.T) {
	onSite(t, 3, func(s *site) {
		for _, h := range s.hosts {
			h.stop()
		}
		plan, late := testpki.Must(fleet.NewPlan(testpki.Must(s.view.Nodes()), nil, time.Now())), 0
		_, err := s.view.Renew(s.Context(), plan, fleet.RolloutLimits{Rate: 1, Timeout: time.Minute}, func(r fleet.Result) {
			if r.Late {
				late++
			} else if r.Outcome == fleet.Unconfirmed {
				for _, h := range s.hosts {
					h.boot()
				}
			}
		})
		if err != nil || late != 1 {
			s.Errorf("%d nodes confirmed late, and the run ended with %v", late, err)
		}
	})
}

func TestAnInterruptedRunCarriesOnAtItsRate(t *testing.T) {
	onSite(t, 8, func(s *site) {
		ctx, cancel := context.WithTimeout(s.Context(), 3500*time.Millisecond)
		defer cancel()
		if got := s.renew(ctx, nil); !strings.Contains(got, "] 4 context deadline exceeded") {
			s.Errorf("after 3.5 s at one node a second: %s", got)
		}
		s.pass(time.Minute)
		s.wantRenew(nil, "map[renewed:4] 0 <nil>")
		s.wantRequests(8 * 4)
		s.wantRenew(nil, "map[renewed:8] 0 <nil>")
		s.wantRequests(8 * 6)
	})
}

func TestAnAgentThatWasOffActsOnceWhenItReturns(t *testing.T) {
	for _, away := range []time.Duration{time.Minute, 2 * lifetime} {
		onSite(t, 1, func(s *site) {
			h := s.hosts[0]
			h.stop()
			s.wantRenew(nil, "map[unconfirmed:1] 0 some nodes have not confirmed")
			s.pass(away)
			for range 2 {
				h.boot()
				s.pass(time.Minute)
				s.wantRequests(4)
			}
		})
	}
}

func TestAnAgentWithoutReportsObeysToo(t *testing.T) {
	onSite(t, 0, func(s *site) {
		h := s.addHost()
		h.silent = true
		h.boot()
		s.wantRenew(s.switchCA(), "map[unconfirmed:1] 0 some nodes have not confirmed")
		s.pass(time.Minute)
		s.wantRequests(4)
	})
}

func TestASlowApproverAndARestartCostNoRequest(t *testing.T) {
	onSite(t, 1, func(s *site) {
		next := s.switchCA()
		s.configure(fake.Config{Decide: func(r *certv1.CertificateSigningRequest) fake.Verdict {
			if r.Spec.SignerName == certv1.KubeletServingSignerName {
				return fake.Pending
			}
			return fake.ApproveAll(r)
		}})
		s.wantRenew(next, "map[failed:1] 0 renewals have failed")
		s.hosts[0].boot()
		s.pass(time.Minute)
		for _, request := range s.Requests() {
			_ = s.Approve(request.Name)
		}
		s.pass(time.Minute)
		s.wantUnmet(fleet.Gates{IssuedBy: next}, 0)
		s.wantRequests(4)
	})
}

func TestOnlyACertificateFromAnotherCAIsReplaced(t *testing.T) {
	onSite(t, 1, func(s *site) {
		next := s.switchCA()
		s.hosts[0].member.Node.Serving().Renew()
		s.pass(time.Minute)
		s.wantRenew(next, "map[renewed:1] 0 <nil>")
		s.wantRequests(4)
	})
}

func TestAWipedHostDoesNotRepeatAnOldRenewRequest(t *testing.T) {
	onSite(t, 1, func(s *site) {
		s.wantRenew(nil, "map[renewed:1] 0 <nil>")
		h := s.hosts[0]
		h.dir = s.TempDir()
		testfiles.Write(filepath.Join(h.dir, "bootstrap"), s.server.BootstrapKubeconfig())
		h.boot()
		s.pass(time.Minute)
		s.wantRequests(6)
	})
}

func TestTheKubeletsOwnCertificateIsNotTheAgentsToRenew(t *testing.T) {
	onSite(t, 0, func(s *site) {
		h := s.addHost()
		h.noServing = true
		h.writeKubeletFile("kubelet-server", testpki.NewCA("old").Leaf())
		h.boot()
		s.pass(time.Minute)
		next := s.switchCA()
		s.wantRenew(next, "map[renewed:1] 0 <nil>")
		s.wantRenew(next, "map[] 0 <nil>")
		s.wantShut(fleet.Gates{IssuedBy: next}, "its kubelet keeps a serving certificate from another CA")
	})
}
