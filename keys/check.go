package keys

import "errors"

// A Checker is a key whose device can be away, busy or reset. A [crypto.Signer] may also be one.
type Checker interface {
	// Check returns nil if the key can sign now. A key that is derived in the
	// device, and not stored, has a nil public half until a Check has succeeded.
	Check() error
}

// ErrLost is what Check and Sign wrap when the key will never sign again, so that its certificate must be replaced.
var ErrLost = errors.New("the key is lost")
