package csr_test

import (
	"crypto/ecdsa"
	"crypto/rsa"
	"crypto/x509"
	"fmt"
	"testing"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

func TestEachKeyTypeGetsUsagesThatFitIt(t *testing.T) {
	cluster := fake.New(fake.Config{Decide: fake.ApproveAll})
	for keyType, want := range map[csr.KeyType]string{
		"": "P-256", csr.P256: "P-256", csr.P384: "P-384", csr.Ed25519: "Ed25519",
		csr.RSA2048: "2048", csr.RSA3072: "3072", csr.RSA4096: "4096",
	} {
		request := testpki.Must(csr.New(testpki.Must(keyType.Generate()), serving(), hosts("a.test")))
		leaf := testpki.Must(request.Obtain(t.Context(), cluster.CSRs(), nil)).Leaf
		got, wantUsage := leaf.PublicKeyAlgorithm.String(), x509.KeyUsageDigitalSignature
		switch key := leaf.PublicKey.(type) {
		case *ecdsa.PublicKey:
			got = key.Params().Name
		case *rsa.PublicKey:
			got, wantUsage = fmt.Sprint(key.N.BitLen()), wantUsage|x509.KeyUsageKeyEncipherment
		}
		if got != want || leaf.KeyUsage != wantUsage || keyType.Validate() != nil {
			t.Errorf("%q gives %s with usage %b", keyType, got, leaf.KeyUsage)
		}
	}
	if _, err := csr.KeyType("rsa1024").Generate(); err == nil {
		t.Error("an unknown type gave a key")
	}
}
