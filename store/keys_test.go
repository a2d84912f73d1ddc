package store_test

import (
	"crypto"
	"crypto/rand"
	"crypto/x509"
	"strings"
	"testing"

	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/keys"
	"github.com/certrotor/certrotor/store"
)

func TestKeyOfAnotherKindIsAnErrorAndStaysWhereItIs(t *testing.T) {
	vault := new(testpki.Vault)
	for name, save := range map[string]func(*folder, crypto.Signer) error{
		"current": func(f *folder, key crypto.Signer) error { return f.Save(entryOf(pairFor(testpki.NewCA("ca"), key))) },
		"pending": func(f *folder, key crypto.Signer) error { return f.SavePending(&store.Pending{Key: key, Name: "a"}) },
	} {
		t.Run(name, func(t *testing.T) {
			f, key := newFolder(t, disk.HasSymlinks), testpki.Must(vault.Generate())
			plain := f.rotate()
			if err := save(f, key); err == nil || !strings.Contains(err.Error(), "keys.Provider") {
				t.Errorf("saved without a provider: %v", err)
			}
			f.Keys = vault
			f.reopen()
			f.wantLoad(plain)
			check(t, save(f, key))
			for _, provider := range []keys.Provider{nil, new(testpki.Vault)} {
				f.Keys = provider
				f.reopen()
				before := f.snapshot()
				if _, err := f.Load(); err == nil || !strings.Contains(err.Error(), testpki.VaultBlock) || f.snapshot() != before {
					t.Errorf("got %v, among %v", err, f.names("*"))
				}
			}
			f.Keys = vault
			f.reopen()
			check(t, testpki.Must(f.Load()).Damage)
		})
	}
}

func pairFor(ca testpki.Pair, key crypto.Signer) testpki.Pair {
	der := testpki.Must(x509.CreateCertificate(rand.Reader, new(x509.Certificate), ca.TLS.Leaf, key.Public(), ca.TLS.PrivateKey))
	return testpki.Pair{TLS: pemfile.NewPair([]*x509.Certificate{testpki.Must(x509.ParseCertificate(der)), ca.TLS.Leaf}, key)}
}
