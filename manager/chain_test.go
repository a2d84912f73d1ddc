package manager_test

import (
	"crypto/rand"
	"crypto/x509"
	"testing"
	"time"

	certv1 "k8s.io/api/certificates/v1"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/store"
)

func TestIntermediateThatEndsFirstSetsTheDeadlineAndTheExpiry(t *testing.T) {
	inScene(t, func(s *scene) {
		intermediate := testpki.NewCA("root").Intermediate("intermediate", testpki.Valid(0, 10*time.Hour))
		leaf := intermediate.Leaf(testpki.Valid(0, lifetime)).TLS
		leaf.Certificate = append(leaf.Certificate, intermediate.TLS.Leaf.Raw)
		s.must(s.disk.Save(store.Entry{Pair: leaf, Requested: s.config.Template.Names()}))
		s.config.Spec = csr.Spec{SignerName: "example.com/a", Usages: []certv1.KeyUsage{certv1.UsageServerAuth}}
		s.set(manually)
		s.start()
		if got := s.Status(); time.Until(got.Certificate.NotAfter) != 10*time.Hour || time.Until(got.RotateAt) > 9*time.Hour {
			s.t.Errorf("it expires at %v, and is due at %v", got.Certificate.NotAfter, got.RotateAt)
		}
		pass(10 * time.Hour)
		s.wantCurrent(nil)
		s.wantState(manager.Requesting, manager.Expired)
	})
}

func TestAChainIsCompletedFromTheCAsAndStored(t *testing.T) {
	inScene(t, func(s *scene) {
		root := testpki.NewCA("root")
		upper := root.Intermediate("upper")
		lower := upper.Intermediate("lower")
		// The same key and name, as a root: whoever has that in its bundle needs no chain.
		asRoot := testpki.Must(x509.ParseCertificate(testpki.Must(x509.CreateCertificate(rand.Reader, lower.TLS.Leaf, lower.TLS.Leaf, lower.TLS.Leaf.PublicKey, lower.TLS.PrivateKey))))
		asRoot.AuthorityKeyId = nil
		s.must(s.disk.Save(store.Entry{Pair: lower.Leaf().TLS, Requested: s.config.Template.Names()}))
		s.config.Spec = csr.Spec{SignerName: "example.com/a", Usages: []certv1.KeyUsage{certv1.UsageServerAuth}}
		s.set(manually)
		s.start()
		for _, step := range []struct {
			cas    []*x509.Certificate
			length int
		}{
			{[]*x509.Certificate{root.TLS.Leaf, upper.TLS.Leaf, root.Intermediate("lower").TLS.Leaf}, 1},
			{[]*x509.Certificate{lower.TLS.Leaf, asRoot}, 1},
			{[]*x509.Certificate{root.TLS.Leaf, upper.TLS.Leaf, lower.TLS.Leaf}, 3},
			{nil, 3},
		} {
			s.SetCAs(step.cas)
			pass(time.Second)
			if served, stored := len(s.Current().Certificate), len(testpki.Must(s.disk.Load()).Current.Pair.Certificate); served != step.length || stored != served {
				s.t.Errorf("it serves %d certificates and has stored %d, want %d", served, stored, step.length)
			}
		}
	})
}
