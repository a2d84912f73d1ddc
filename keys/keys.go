// Package keys is the seam between certificates and where their keys live.
//
// By default a key is made in memory and stored as PKCS #8. A [Provider] lets
// it be one that cannot be exported, such as a key in a TPM or an HSM.
package keys

import (
	"crypto"
	"encoding/pem"
	"errors"
)

// A Provider makes keys, and turns them into PEM blocks and back. It must be
// safe for concurrent use.
//
// Encode and Decode return [errors.ErrUnsupported] for what is not theirs. An
// ordinary key is then stored and read as usual, so a folder can move to a
// Provider at its next rotation.
type Provider interface {
	// Generate returns a new key.
	Generate() (crypto.Signer, error)
	// Encode returns what Decode needs to use the key again, such as a handle or
	// a wrapped key. The block's Type ends in "PRIVATE KEY", and it has no Headers.
	Encode(crypto.Signer) (*pem.Block, error)
	// Decode is called whenever a store is read, so it should be cheap, and leave
	// the device alone until the key signs. Its error never makes a store drop the key.
	Decode(*pem.Block) (crypto.Signer, error)
}

// A Checker is a key whose device can be away, busy or reset. Any [crypto.Signer] may also be one.
type Checker interface {
	// Check returns nil if the key can sign now. While it cannot, its Public method may return nil.
	Check() error
}

// ErrLost is what Check wraps when waiting will not bring the key back. A manager then replaces
// its certificate, or its pending CSR if Sign wraps it too.
var ErrLost = errors.New("the key is lost")

// Check returns nil for a key that is no [Checker].
func Check(key crypto.PrivateKey) error {
	if checker, ok := key.(Checker); ok {
		return checker.Check()
	}
	return nil
}
