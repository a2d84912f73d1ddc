package pemfile

import (
	"cmp"
	"crypto"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"slices"

	"github.com/certrotor/certrotor/keys"
)

// SameKey reports whether two public keys are equal.
func SameKey(a, b crypto.PublicKey) bool {
	key, ok := a.(interface{ Equal(crypto.PublicKey) bool })
	return ok && key.Equal(b)
}

// NewPair joins a chain, leaf first, and the leaf's key.
func NewPair(chain []*x509.Certificate, key crypto.Signer) *tls.Certificate {
	pair := &tls.Certificate{Leaf: chain[0], PrivateKey: key}
	for _, cert := range chain {
		pair.Certificate = append(pair.Certificate, cert.Raw)
	}
	return pair
}

// Pair finds the certificate that belongs to one of the keys, and makes it the
// leaf. The other certificates follow it in their order.
func (c Contents) Pair() (*tls.Certificate, error) {
	switch {
	case len(c.Certificates) == 0:
		return nil, noCertificate()
	case len(c.Keys) == 0:
		return nil, formatError("no private key: the file is empty, or has no PRIVATE KEY block")
	}
	byPublicKey := map[string]crypto.Signer{}
	for _, key := range c.Keys {
		public, _ := x509.MarshalPKIXPublicKey(key.Public())
		byPublicKey[string(public)] = key
	}
	for i, cert := range c.Certificates {
		public, err := x509.MarshalPKIXPublicKey(cert.PublicKey)
		if key, found := byPublicKey[string(public)]; found && err == nil {
			return NewPair(slices.Concat(c.Certificates[i:i+1], c.Certificates[:i], c.Certificates[i+1:]), key), nil
		}
	}
	return nil, formatError("the private key does not match the certificate")
}

// ParsePair takes a chain from one text and its key from another. The provider may be nil.
func ParsePair(provider keys.Provider, certPEM, keyPEM []byte) (*tls.Certificate, error) {
	chain, chainErr := ParseWith(provider, certPEM)
	key, keyErr := ParseWith(provider, keyPEM)
	// The key's error comes first, because it may be that of a device and not of the text.
	if err := cmp.Or(keyErr, chainErr); err != nil {
		return nil, err
	}
	return Contents{Certificates: chain.Certificates, Keys: key.Keys}.Pair()
}

// Load reads and parses a file. Errors name it.
func Load(path string) (Contents, error) { return LoadWith(nil, path) }

// LoadWith is to Load what [ParseWith] is to Parse.
func LoadWith(provider keys.Provider, path string) (Contents, error) {
	data, err := ReadFile(path)
	if err != nil {
		return Contents{}, err
	}
	contents, err := ParseWith(provider, data)
	if err != nil {
		return Contents{}, fmt.Errorf("%s: %w", path, err)
	}
	return contents, nil
}

// LoadPair reads a chain from one file and its key from another, or from the same.
func LoadPair(certFile, keyFile string) (*tls.Certificate, error) {
	contents, err := Load(certFile)
	if err != nil {
		return nil, err
	}
	files := certFile
	if keyFile != certFile {
		other, err := Load(keyFile)
		if err != nil {
			return nil, err
		}
		contents.Keys = other.Keys
		files += " and " + keyFile
	}
	pair, err := contents.Pair()
	if err != nil {
		return nil, fmt.Errorf("%s: %w", files, err)
	}
	return pair, nil
}
