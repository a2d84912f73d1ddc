// Package tpm keeps keys in a TPM 2.0, from which they cannot be copied.
//
// A [Device] is a [keys.Provider] for the keys of certificates, and also has a
// host key. All keys are ECDSA P-256, and all are a [keys.Checker]. The TPM is
// open only during an operation, and keeps no object of ours between two.
package tpm

import (
	"crypto"
	"fmt"

	"github.com/google/go-tpm/tpm2"

	"github.com/certrotor/certrotor/keys"
)

// DefaultPath is the kernel's resource manager on Linux, which any number of programs can share.
const DefaultPath = "/dev/tpmrm0"

// A Device is a TPM. The zero Device is the one at [DefaultPath]. It is safe for concurrent use.
type Device struct {
	// Path is a character device, or the Unix socket of swtpm.
	Path string
}

var _ keys.Provider = Device{}

// Generate makes a key under the owner hierarchy's storage key. If that hierarchy
// has a password, it uses the persistent storage key 0x81000001.
func (d Device) Generate() (crypto.Signer, error) {
	var file keyFile
	err := d.use(func(s *session) error {
		var created *tpm2.CreateResponse
		parent, err := s.underParent(tpm2.TPMRHOwner, false, func(parent tpm2.NamedHandle) (err error) {
			if created, err = (tpm2.Create{ParentHandle: parent, InPublic: tpm2.New2B(signingTemplate(""))}).Execute(s.tpm); err != nil {
				return fmt.Errorf("make a key: %w", err)
			}
			return nil
		})
		if err == nil {
			file = newKeyFile(parent, created.OutPublic, created.OutPrivate)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return d.storedKey(file)
}

// HostKey returns the key that identifies this TPM to certrotor. It is derived
// from the endorsement seed at each use, so it needs no file and outlasts a clear.
// The TPM is not touched until the key is used: [keys.Check] tells whether it works.
func (d Device) HostKey() crypto.Signer { return hostKey{d} }
