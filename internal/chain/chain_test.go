package chain_test

import (
	"crypto/x509"
	"testing"
	"time"

	"github.com/certrotor/certrotor/internal/chain"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

func TestValidityIsThatOfThePath(t *testing.T) {
	root := testpki.NewCA("root", testpki.Valid(-time.Hour, time.Minute))
	upper := root.Intermediate("upper", testpki.Valid(-time.Hour, time.Hour))
	lower := upper.Intermediate("lower", testpki.Valid(-time.Second, 2*time.Hour))
	leaf := lower.Leaf()
	stranger := root.Intermediate("lower", testpki.Valid(-time.Hour, -time.Minute))
	for name, test := range map[string]struct {
		others     []testpki.Pair
		start, end testpki.Pair
	}{
		"alone":                          {nil, leaf, leaf},
		"one intermediate":               {[]testpki.Pair{lower}, lower, lower},
		"two, in any order, with a root": {[]testpki.Pair{root, upper, lower}, lower, upper},
		"the issuer's name, another key": {[]testpki.Pair{stranger}, leaf, leaf},
	} {
		certs := []*x509.Certificate{leaf.TLS.Leaf}
		for _, other := range test.others {
			certs = append(certs, other.TLS.Leaf)
		}
		got := chain.Leaf(pemfile.NewPair(certs, nil))
		if !got.NotBefore.Equal(test.start.TLS.Leaf.NotBefore) || !got.NotAfter.Equal(test.end.TLS.Leaf.NotAfter) || !got.Equal(leaf.TLS.Leaf) {
			t.Errorf("%s: valid from %v to %v", name, got.NotBefore, got.NotAfter)
		}
	}
}
