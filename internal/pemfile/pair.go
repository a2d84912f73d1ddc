package pemfile

import (
	"cmp"
	"crypto"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"slices"
	"strings"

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

// A KeyError is a key block that takes another keys.Provider, or converting. It is no damage.
type KeyError struct {
	line  int
	label string
	cause error
}

func (e *KeyError) Error() string {
	return fmt.Sprintf("line %d: cannot use the %.40q block: %v", e.line, e.label, e.cause)
}

func (e *KeyError) Unwrap() error { return e.cause }

func decodeKey(provider keys.Provider, b block) (crypto.Signer, error) {
	if provider != nil && !b.encrypted {
		key, err := provider.Decode(&pem.Block{Type: b.label, Bytes: b.der})
		if err == nil {
			return key, nil
		} else if !errors.Is(err, errors.ErrUnsupported) {
			return nil, &KeyError{b.line, b.label, err}
		}
	}
	switch key := parseKey(b.der); {
	case key != nil:
		return key, nil
	case b.encrypted:
		return nil, &KeyError{b.line, b.label, errors.New("the private key is encrypted; decrypt it with: openssl pkey -in FILE -out plain.key")}
	case b.label == "OPENSSH PRIVATE KEY":
		return nil, &KeyError{b.line, b.label, errors.New("the key is in OpenSSH format; convert a copy with: ssh-keygen -p -m PKCS8 -f FILE")}
	case slices.Contains([]string{"PRIVATE KEY", "RSA PRIVATE KEY", "EC PRIVATE KEY"}, b.label):
		return nil, lineError(b.line, "the private key is damaged, or is not an RSA, ECDSA or Ed25519 key")
	}
	return nil, &KeyError{b.line, b.label, errors.New("it is another kind of key; use the key type or the provider that made it")}
}

// parseKey tries PKCS #8, PKCS #1 and SEC 1 whatever the label says, as crypto/tls does.
func parseKey(der []byte) crypto.Signer {
	// RSA with 16,384 bits takes 9 KiB. Checking a far larger key would take minutes.
	if len(der) > 16<<10 {
		return nil
	}
	if key, err := x509.ParsePKCS8PrivateKey(der); err == nil {
		signer, _ := key.(crypto.Signer)
		return signer
	}
	if key, err := x509.ParsePKCS1PrivateKey(der); err == nil {
		return key
	}
	if key, err := x509.ParseECPrivateKey(der); err == nil {
		return key
	}
	return nil
}

// EncodeKey returns key as a PKCS #8 block.
func EncodeKey(key crypto.PrivateKey) ([]byte, error) { return EncodeKeyWith(nil, key) }

// EncodeKeyWith is like EncodeKey, but offers the key to provider first, unless that is nil.
func EncodeKeyWith(provider keys.Provider, key crypto.PrivateKey) ([]byte, error) {
	if signer, ok := key.(crypto.Signer); ok && provider != nil {
		switch block, err := provider.Encode(signer); {
		case errors.Is(err, errors.ErrUnsupported):
		case err != nil:
			return nil, err
		case !strings.HasSuffix(block.Type, "PRIVATE KEY") || block.Type != strings.ToUpper(block.Type) || len(block.Headers) > 0:
			return nil, fmt.Errorf("a %q block could not be read back: its type must be in upper case and end in PRIVATE KEY, and it can have no headers", block.Type)
		default:
			return pem.EncodeToMemory(block), nil
		}
	}
	der, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return nil, fmt.Errorf("a key of type %T cannot be exported, so storing it takes its keys.Provider", key)
	}
	return pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der}), nil
}

// EncodeCertificates returns one block for each DER certificate.
func EncodeCertificates(ders ...[]byte) []byte {
	var text []byte
	for _, der := range ders {
		text = append(text, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})...)
	}
	return text
}

// EncodeBundle is [EncodeCertificates] for parsed ones.
func EncodeBundle(certs []*x509.Certificate) (text []byte) {
	for _, cert := range certs {
		text = append(text, EncodeCertificates(cert.Raw)...)
	}
	return text
}
