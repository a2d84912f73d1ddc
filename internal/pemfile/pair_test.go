package pemfile_test

import (
	"bytes"
	"crypto"
	"crypto/x509"
	"errors"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

func TestLoadPairPutsTheLeafFirstWhateverTheOrder(t *testing.T) {
	ca, file := testpki.NewCA("ca"), filepath.Join(t.TempDir(), "pair.pem")
	leaf := ca.Leaf()
	for _, parts := range [][][]byte{{leaf.Cert, ca.Cert, leaf.Key}, {leaf.Key, leaf.Cert, ca.Cert}, {ca.Cert, leaf.Key, leaf.Cert}} {
		testfiles.Write(file, parts...)
		pair := testpki.Must(pemfile.LoadPair(file, file))
		if !pair.Leaf.Equal(leaf.TLS.Leaf) || !bytes.Equal(pemfile.EncodeCertificates(pair.Certificate...), slices.Concat(leaf.Cert, ca.Cert)) {
			t.Errorf("the chain starts with %s", pair.Leaf.Subject)
		}
	}
}

func TestLoadPairNamesTheFileAtFault(t *testing.T) {
	ca, cert, key := testpki.NewCA("ca"), filepath.Join(t.TempDir(), "tls.crt"), filepath.Join(t.TempDir(), "tls.key")
	if _, err := pemfile.LoadPair(cert, key); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("without files: %v", err)
	}
	for want, files := range map[string][2][]byte{
		"tls.key: the private key does not match": {ca.Cert, ca.Leaf().Key},
		"tls.key: no private key":                 {ca.Cert, nil},
		"tls.key: no certificate":                 {ca.Key, ca.Cert},
		"tls.key: line 1":                         {ca.Cert, ca.Key[:100]},
		"tls.crt: line 3":                         {slices.Concat([]byte("\r\n\r\n"), ca.Cert[:100]), ca.Key},
		"tls.crt: larger than":                    {make([]byte, pemfile.MaxSize+1), ca.Key},
	} {
		testfiles.Write(cert, files[0])
		testfiles.Write(key, files[1])
		if _, err := pemfile.LoadPair(cert, key); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	if _, err := pemfile.ReadFile(t.TempDir()); !pemfile.IsForeign(err) {
		t.Errorf("a folder: %v", err)
	}
}

type countingKey struct {
	crypto.Signer
	looks *int
}

func (k countingKey) Public() crypto.PublicKey {
	*k.looks++
	return k.Signer.Public()
}

func TestPairLooksAtEachKeyOfACrowdedFileOnce(t *testing.T) {
	ca, looks := testpki.NewCA("ca"), 0
	leaf, stray := ca.Leaf(), countingKey{ca.Leaf().TLS.PrivateKey.(crypto.Signer), &looks}
	contents := pemfile.Contents{
		Certificates: append(slices.Repeat([]*x509.Certificate{ca.TLS.Leaf}, 4000), leaf.TLS.Leaf),
		Keys:         append(slices.Repeat([]crypto.Signer{stray}, 12000), leaf.TLS.PrivateKey.(crypto.Signer)),
	}
	if pair := testpki.Must(contents.Pair()); !pair.Leaf.Equal(leaf.TLS.Leaf) || looks > 12000 {
		t.Errorf("found %s after %d looks at a key", pair.Leaf.Subject, looks)
	}
}
