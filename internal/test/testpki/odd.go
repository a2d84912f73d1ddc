package testpki

import (
	"bytes"
	"crypto/x509"
	"math/big"

	"github.com/certrotor/certrotor/internal/pemfile"
)

// OddRoot returns, as PEM, a root with a negative serial number, which Go refuses to parse.
func OddRoot(name string) []byte {
	der := NewCA(name, func(c *x509.Certificate) { c.SerialNumber = big.NewInt(0x7abcdef0) }).TLS.Leaf.Raw
	return pemfile.EncodeCertificates(bytes.Replace(der, []byte{0x7a, 0xbc, 0xde, 0xf0}, []byte{0xfa, 0xbc, 0xde, 0xf0}, 1))
}
