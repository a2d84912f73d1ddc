package tpm

import (
	"crypto"
	"crypto/ecdsa"
	"errors"
	"fmt"
	"io"
	"sync/atomic"

	"github.com/google/go-tpm/tpm2"

	"github.com/certrotor/certrotor/keys"
)

// A storedKey is a certificate's key, which its parent in the TPM has encrypted.
type storedKey struct {
	device  Device
	file    keyFile
	public  *ecdsa.PublicKey
	area    tpm2.TPM2BPublic
	private tpm2.TPM2BPrivate
	// saved spares each signature but the first the derivation of the parent, which is a chip's slowest step.
	saved atomic.Pointer[savedKey]
}

type savedKey struct {
	context tpm2.TPMSContext
	name    tpm2.TPM2BName
}

func (k *storedKey) Public() crypto.PublicKey { return k.public }

func (k *storedKey) Sign(_ io.Reader, digest []byte, _ crypto.SignerOpts) ([]byte, error) {
	return k.device.sign(k.load, digest)
}

func (k *storedKey) Check() error { return k.device.check(k.load) }

func (k *storedKey) load(s *session) (tpm2.NamedHandle, error) {
	// A saved context ends with a reset of the TPM.
	if saved := k.saved.Load(); saved != nil {
		if restored, err := (tpm2.ContextLoad{Context: saved.context}).Execute(s.tpm); err == nil {
			return s.hold(restored.LoadedHandle, saved.name), nil
		}
	}
	parent, err := s.parent(tpm2.TPMHandle(k.file.Parent))
	if err != nil {
		return tpm2.NamedHandle{}, lostIf(err, tpm2.TPMRCHandle)
	}
	loaded, err := tpm2.Load{ParentHandle: parent, InPublic: k.area, InPrivate: k.private}.Execute(s.tpm)
	if err != nil {
		return tpm2.NamedHandle{}, lostIf(fmt.Errorf("load the key: %w", err), tpm2.TPMRCIntegrity)
	}
	key := s.hold(loaded.ObjectHandle, loaded.Name)
	if saved, err := (tpm2.ContextSave{SaveHandle: key.Handle}).Execute(s.tpm); err == nil {
		k.saved.Store(&savedKey{saved.Context, key.Name})
	}
	return key, nil
}

// lostIf takes the code for a sign that the parent is another one now, or gone.
func lostIf(err error, code tpm2.TPMRC) error {
	if errors.Is(err, code) {
		return fmt.Errorf("%w: the TPM was cleared, or the key is from another one", keys.ErrLost)
	}
	return err
}

type hostKey struct{ device Device }

func (k hostKey) Public() (public crypto.PublicKey) {
	err := k.device.use(func(s *session) error {
		_, area, err := s.primary(tpm2.TPMRHEndorsement, signingTemplate(hostKeyLabel))
		if err == nil {
			public, err = publicKey(area)
		}
		return err
	})
	if err != nil {
		return nil
	}
	return public
}

func (k hostKey) Sign(_ io.Reader, digest []byte, _ crypto.SignerOpts) ([]byte, error) {
	return k.device.sign(k.load, digest)
}

func (k hostKey) Check() error { return k.device.check(k.load) }

func (hostKey) load(s *session) (tpm2.NamedHandle, error) {
	key, _, err := s.primary(tpm2.TPMRHEndorsement, signingTemplate(hostKeyLabel))
	if err != nil {
		return key, fmt.Errorf("the endorsement hierarchy: %w", err)
	}
	return key, nil
}
