package tpm

import (
	"crypto"
	"crypto/ecdsa"
	"encoding/asn1"
	"encoding/pem"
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
	var key tpm2.NamedHandle
	_, err := s.underParent(tpm2.TPMHandle(k.file.Parent), true, func(parent tpm2.NamedHandle) error {
		loaded, err := tpm2.Load{ParentHandle: parent, InPublic: k.area, InPrivate: k.private}.Execute(s.tpm)
		switch {
		case errors.Is(err, tpm2.TPMRCIntegrity):
			return errOtherParent
		case err != nil:
			return fmt.Errorf("load the key: %w", err)
		}
		key = s.hold(loaded.ObjectHandle, loaded.Name)
		return nil
	})
	if errors.Is(err, tpm2.TPMRCHandle) {
		err = errOtherParent
	}
	if err != nil {
		return key, err
	}
	if saved, err := (tpm2.ContextSave{SaveHandle: key.Handle}).Execute(s.tpm); err == nil {
		k.saved.Store(&savedKey{saved.Context, key.Name})
	}
	return key, nil
}

// errOtherParent means that the key's parent is gone, or that the one within reach did not make the key.
var errOtherParent = fmt.Errorf("%w: the TPM was cleared, or the key is from another one", keys.ErrLost)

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

const blockType = "TSS2 PRIVATE KEY"

var oidLoadableKey = asn1.ObjectIdentifier{2, 23, 133, 10, 1, 3}

// A keyFile is the ASN.1 in a TSS2 PRIVATE KEY block, for a key without a policy.
type keyFile struct {
	Type      asn1.ObjectIdentifier
	EmptyAuth bool `asn1:"explicit,optional,tag:0"`
	Parent    int64
	// Public and Private are a TPM2B_PUBLIC and a TPM2B_PRIVATE, which the parent has encrypted.
	Public, Private []byte
}

func newKeyFile(parent tpm2.TPMHandle, public tpm2.TPM2BPublic, private tpm2.TPM2BPrivate) keyFile {
	return keyFile{Type: oidLoadableKey, EmptyAuth: true, Parent: int64(parent), Public: tpm2.Marshal(public), Private: tpm2.Marshal(private)}
}

// Encode returns a TSS2 PRIVATE KEY block, which is of use only with the TPM that made the key.
func (Device) Encode(signer crypto.Signer) (*pem.Block, error) {
	key, ours := signer.(*storedKey)
	if !ours {
		return nil, errors.ErrUnsupported
	}
	der, err := asn1.Marshal(key.file)
	return &pem.Block{Type: blockType, Bytes: der}, err
}

// Decode is the inverse of Encode. It works without the TPM.
func (d Device) Decode(block *pem.Block) (crypto.Signer, error) {
	if block.Type != blockType {
		return nil, errors.ErrUnsupported
	}
	var file keyFile
	rest, err := asn1.Unmarshal(block.Bytes, &file)
	if err != nil || len(rest) > 0 || !file.Type.Equal(oidLoadableKey) || !file.EmptyAuth {
		return nil, errors.New("the TPM key is damaged, or has a password or a policy")
	}
	return d.storedKey(file)
}

func (d Device) storedKey(file keyFile) (crypto.Signer, error) {
	area, areaErr := tpm2.Unmarshal[tpm2.TPM2BPublic](file.Public)
	private, privateErr := tpm2.Unmarshal[tpm2.TPM2BPrivate](file.Private)
	if areaErr != nil || privateErr != nil {
		return nil, errors.New("the TPM key is damaged")
	}
	public, err := publicKey(*area)
	if err != nil {
		return nil, fmt.Errorf("the TPM key: %w", err)
	}
	return &storedKey{device: d, file: file, public: public, area: *area, private: *private}, nil
}
