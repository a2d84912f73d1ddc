package manager_test

import (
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
