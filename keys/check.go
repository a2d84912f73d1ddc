package keys

import (
	"crypto"
	"errors"
)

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
