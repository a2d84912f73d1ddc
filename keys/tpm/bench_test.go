//go:build linux

package tpm_test

import (
	"crypto"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"net"
	"testing"
	"time"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

// BenchmarkHandshake times both ends of a full TLS 1.3 handshake, with each kind of server key.
func BenchmarkHandshake(b *testing.B) {
	for _, kind := range []csr.KeyType{csr.P256, csr.P384, csr.Ed25519, csr.RSA2048, csr.RSA3072, csr.RSA4096} {
		b.Run(string(kind), func(b *testing.B) { handshakes(b, testpki.Must(kind.Generate())) })
	}
	b.Run("tpm", func(b *testing.B) {
		_, _, key := start(b)
		handshakes(b, key)
	})
}

func handshakes(b *testing.B, key crypto.Signer) {
	ca := testpki.NewCA("ca")
	template := &x509.Certificate{DNSNames: []string{"host"}, NotAfter: time.Now().Add(time.Hour)}
	leaf := testpki.Must(x509.CreateCertificate(rand.Reader, template, ca.TLS.Leaf, key.Public(), ca.TLS.PrivateKey))
	server := &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{leaf}, PrivateKey: key}}, SessionTicketsDisabled: true}
	client := &tls.Config{RootCAs: ca.Pool(), ServerName: "host"}
	for b.Loop() {
		near, far := net.Pipe()
		go func() { _ = tls.Server(far, server).Handshake(); _ = far.Close() }()
		if err := tls.Client(near, client).Handshake(); err != nil {
			b.Fatal(err)
		}
		_ = near.Close()
	}
}
