package manager_test

import (
	"errors"
	"net"
	"net/url"
	"testing"
	"time"

	certv1 "k8s.io/api/certificates/v1"

	"github.com/certrotor/certrotor/csr"
)

func TestAddedAndRemovedNamesAreActedOnAtOnce(t *testing.T) {
	inScene(t, func(s *scene) {
		s.start()
		s.ask("a.test", "b.test")
		s.wantServed("a.test", "b.test")
		s.ask("b.test")
		s.wantServed("b.test")
		s.wantRequests(3)
	})
}

func TestNameRemovedWhileDownLeavesTheCertificate(t *testing.T) {
	inScene(t, func(s *scene) {
		s.config.Template = new(hosts("a.test", "b.test"))
		s.start()
		s.config.Template = new(hosts("a.test"))
		s.start()
		s.wantServed("a.test")
	})
}

func TestSpellingIsNoChange(t *testing.T) {
	inScene(t, func(s *scene) {
		s.config.Template.DNSNames = []string{"a.test", "b.test"}
		s.config.Template.IPAddresses = []net.IP{net.ParseIP("2001:db8::1"), net.ParseIP("10.0.0.1")}
		s.start()
		same := hosts("B.Test.", "", "a.test", "b.test")
		same.IPAddresses = []net.IP{{10, 0, 0, 1}, nil, net.ParseIP("2001:0DB8:0:0::0001")}
		s.must(s.SetTemplate(same))
		s.config.Template = &same
		s.start()
		s.wantRequests(1)
	})
}

func TestURIAndEmailNamesCount(t *testing.T) {
	inScene(t, func(s *scene) {
		s.config.Spec = csr.Spec{SignerName: "example.com/mesh", Usages: []certv1.KeyUsage{certv1.UsageClientAuth}}
		s.start()
		template := hosts("a.test")
		template.URIs = []*url.URL{{Scheme: "spiffe", Host: "mesh.test", Path: "/a"}}
		s.must(s.SetTemplate(template))
		template.EmailAddresses = []string{"ops@a.test"}
		s.must(s.SetTemplate(template))
		s.wantRequests(3)
		if leaf := s.Current().Leaf; len(leaf.URIs) != 1 || len(leaf.EmailAddresses) != 1 {
			s.t.Errorf("it has %v and %v", leaf.URIs, leaf.EmailAddresses)
		}
	})
}

func TestInvalidOrClearedTemplateKeepsTheCertificate(t *testing.T) {
	inScene(t, func(s *scene) {
		s.start()
		if err := s.SetTemplate(hosts("fe80::1%eth0")); err == nil {
			s.t.Error("a zoned address became a DNS name")
		}
		s.ClearTemplate(errors.New("no address"))
		pass(day)
		s.wantServed("a.test")
		s.ask("a.test")
		s.wantRequests(1)
		s.wantAllWell()
	})
}

func TestChangeSupersedesAPendingRequest(t *testing.T) {
	inScene(t, func(s *scene) {
		s.set(manually)
		s.start()
		superseded := s.Status().Request
		s.ask("b.test")
		s.must(s.cluster.Approve(superseded))
		s.wantCurrent(nil)
		s.approve()
		s.wantServed("b.test")
	})
}

func TestChangeDoesNotWaitOutADenialOfOtherNames(t *testing.T) {
	inScene(t, func(s *scene) {
		s.set(denying)
		s.start()
		pass(time.Hour)
		s.set(nil)
		s.ask("b.test")
		s.wantServed("b.test")
	})
}

func TestChangeThatIsTakenBackEndsTheRequestAndItsError(t *testing.T) {
	inScene(t, func(s *scene) {
		s.start()
		s.set(denying)
		s.ask("b.test")
		s.wantCause("denied")
		s.ask("a.test")
		s.wantAllWell()
		s.ask("b.test") // The back-off still lasts, and has its cause.
		s.wantCause("denied")
		s.ask("a.test")
		pass(time.Hour)
		s.wantRequests(2)
		s.wantAllWell()
	})
}
