package certificate

import (
	"cmp"
	"crypto"
	"crypto/ecdsa"
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"
	"errors"

	"github.com/certrotor/certrotor/csr"
)

// A generator is the keys.Provider for [Config.GenerateKey]. One goroutine uses it at a time.
type generator struct {
	generate func() (crypto.Signer, error)
	next     crypto.Signer
}

// peek returns the key that Generate will.
func (g *generator) peek() (key crypto.Signer, err error) {
	g.next, err = g.Generate()
	return g.next, err
}

func (g *generator) Generate() (crypto.Signer, error) {
	if key := g.next; key != nil {
		g.next = nil
		return key, nil
	}
	if g.generate == nil {
		return csr.P256.Generate()
	}
	key, err := g.generate()
	if err := cmp.Or(err, checkStrength(key)); err != nil {
		return nil, err
	}
	return key, nil
}

func checkStrength(key crypto.Signer) error {
	switch key := key.(type) {
	case *rsa.PrivateKey:
		if key != nil && key.N.BitLen() >= 2048 {
			return nil
		}
	case *ecdsa.PrivateKey:
		if key != nil && key.Params().BitSize >= 256 {
			return nil
		}
	}
	return errors.New("GenerateKey must return an RSA key of at least 2048 bits, or an ECDSA key of at least 256")
}

// Encode takes any plain key, so that a pending one is always resumed.
func (*generator) Encode(key crypto.Signer) (*pem.Block, error) {
	der, err := x509.MarshalPKCS8PrivateKey(key)
	return &pem.Block{Type: "PRIVATE KEY", Bytes: der}, err
}

func (*generator) Decode(*pem.Block) (crypto.Signer, error) { return nil, errors.ErrUnsupported }
