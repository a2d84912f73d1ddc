package rollover

import (
	"crypto"
	"crypto/x509"
	"testing"
	"time"

	"github.com/certrotor/certrotor/internal/authority"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

func TestAnOldCAThatMayNotSignCAsIsRefused(t *testing.T) {
	next := testpki.Must(authority.New("next", testpki.NewKey(), time.Hour))
	for _, leavesOnly := range []bool{false, true} {
		old := testpki.NewCA("old", func(c *x509.Certificate) { c.MaxPathLenZero = leavesOnly }).TLS
		if err := checkCross(authority.CA{Cert: old.Leaf, Key: old.PrivateKey.(crypto.Signer)}, next); (err != nil) != leavesOnly {
			t.Errorf("with a path length of zero %t: %v", leavesOnly, err)
		}
	}
}
