package pemfile

import (
	"crypto"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/certrotor/certrotor/keys"
)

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
