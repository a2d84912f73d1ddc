package tpm

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"encoding/asn1"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"slices"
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

// persistentParent is where the TCG's provisioning guidance puts a storage key for everyone's use.
const persistentParent tpm2.TPMHandle = 0x81000001

var errPassword = errors.New("it is locked with a password, which certrotor does not take")

func refusesPassword(err error) bool {
	return errors.Is(err, tpm2.TPMRCBadAuth) || errors.Is(err, tpm2.TPMRCAuthFail) || errors.Is(err, tpm2.TPMRCAuthUnavailable)
}

// A parentUse is a command that needs the parent's password, which is always the empty one.
type parentUse func(parent tpm2.NamedHandle) error

// underParent runs use with the storage key that handle stands for: that of the owner hierarchy,
// or a persistent one. If the owner hierarchy has a password, persistentParent takes its
// place. Trusted says that a stored key shows the empty password to have worked for handle.
// It returns the handle that it used.
func (s *session) underParent(handle tpm2.TPMHandle, trusted bool, use parentUse) (tpm2.TPMHandle, error) {
	if handle != tpm2.TPMRHOwner {
		return handle, s.underPersistent(handle, trusted, use)
	}
	// A hierarchy's password does not count towards a lockout.
	parent, _, err := s.primary(handle, parentTemplate())
	if err == nil {
		return handle, use(parent)
	}
	if !errors.Is(err, errPassword) {
		return handle, fmt.Errorf("the owner hierarchy: %w", err)
	}
	switch fallbackErr := s.underPersistent(persistentParent, false, use); {
	case fallbackErr == nil:
		return persistentParent, nil
	case errors.Is(fallbackErr, tpm2.TPMRCHandle):
		return handle, fmt.Errorf("the owner hierarchy: %w; put a storage key with noDA at %#x", err, uint32(persistentParent))
	case errors.Is(fallbackErr, errOtherParent):
		return handle, fmt.Errorf("%w: the owner hierarchy has a password now, so new keys go under %#x", keys.ErrLost, uint32(persistentParent))
	default:
		return handle, fmt.Errorf("the owner hierarchy has a password: %w", fallbackErr)
	}
}

// underPersistent runs use unless a wrong password could lead to a lockout.
func (s *session) underPersistent(handle tpm2.TPMHandle, trusted bool, use parentUse) error {
	fail := func(err error) error { return fmt.Errorf("the parent key %#x: %w", uint32(handle), err) }
	object, err := tpm2.ReadPublic{ObjectHandle: handle}.Execute(s.tpm)
	if err != nil {
		return fail(err)
	}
	public, err := object.OutPublic.Contents()
	if err != nil {
		return fail(err)
	}
	locked := fail(fmt.Errorf("%w; replace it with one that has noDA and no password", errPassword))
	name := string(object.Name.Buffer)
	if !public.ObjectAttributes.NoDA {
		accepted, tried := s.chip.acceptsEmpty[name]
		if tried && !accepted {
			return locked
		}
		if err := s.checkLockoutRisk(trusted || accepted); err != nil {
			return fail(err)
		}
	}
	err = use(tpm2.NamedHandle{Handle: handle, Name: object.Name})
	if refusesPassword(err) {
		s.chip.acceptsEmpty[name] = false
		return locked
	}
	if err == nil || errors.Is(err, errOtherParent) {
		s.chip.acceptsEmpty[name] = true
	}
	return err
}

// checkLockoutRisk reads the TPM's count of failures, which is the one record of an earlier try
// that outlasts a restart. An unknown parent is tried only while the count is zero. Power cuts
// and other programs raise it too, so a trusted one is tried up to half of the limit.
func (s *session) checkLockoutRisk(trusted bool) error {
	listed, err := tpm2.GetCapability{Capability: tpm2.TPMCapTPMProperties, Property: uint32(tpm2.TPMPTLockoutCounter), PropertyCount: 2}.Execute(s.tpm)
	if err != nil {
		return err
	}
	properties, err := listed.CapabilityData.Data.TPMProperties()
	if err != nil {
		return err
	}
	values := map[tpm2.TPMPT]uint32{}
	for _, property := range properties.TPMProperty {
		values[property.Property] = property.Value
	}
	failures, limit := values[tpm2.TPMPTLockoutCounter], values[tpm2.TPMPTMaxAuthFail]
	if failures+1 < limit && (failures == 0 || trusted && failures <= limit/2) {
		return nil
	}
	return fmt.Errorf("it lacks noDA, and is left alone while the TPM counts %d of the %d failures that lock it out; "+
		"wait, or replace it with one that has noDA and no password", failures, limit)
}

// A primary key is derived from its template. To change a template here would
// change every host's key, or orphan every stored one.

// hostKeyLabel sets the host key apart from those of other programs.
const hostKeyLabel = "certrotor host key 1"

// signingTemplate sets NoDA, or power cuts would count as guessed passwords and lock the key out.
func signingTemplate(label string) tpm2.TPMTPublic {
	return tpm2.TPMTPublic{
		Type: tpm2.TPMAlgECC, NameAlg: tpm2.TPMAlgSHA256,
		ObjectAttributes: tpm2.TPMAObject{FixedTPM: true, FixedParent: true, SensitiveDataOrigin: true, UserWithAuth: true, NoDA: true, SignEncrypt: true},
		Parameters:       tpm2.NewTPMUPublicParms(tpm2.TPMAlgECC, &tpm2.TPMSECCParms{CurveID: tpm2.TPMECCNistP256}),
		Unique:           tpm2.NewTPMUPublicID(tpm2.TPMAlgECC, &tpm2.TPMSECCPoint{X: tpm2.TPM2BECCParameter{Buffer: []byte(label)}}),
	}
}

// parentTemplate is the TCG's storage key with an empty unique field, which is what OpenSSL's TPM provider derives.
func parentTemplate() tpm2.TPMTPublic {
	template := tpm2.ECCSRKTemplate
	template.Unique = tpm2.NewTPMUPublicID(tpm2.TPMAlgECC, new(tpm2.TPMSECCPoint))
	return template
}

// hasOurTemplate ignores the key itself.
func hasOurTemplate(area tpm2.TPM2BPublic) bool {
	public, err := area.Contents()
	if err != nil || public.Type != tpm2.TPMAlgECC {
		return false
	}
	public.Unique = parentTemplate().Unique
	encoded := tpm2.Marshal(*public)
	return slices.Equal(encoded, tpm2.Marshal(parentTemplate())) || slices.Equal(encoded, tpm2.Marshal(signingTemplate("")))
}

const coordinateSize = 32

func publicKey(area tpm2.TPM2BPublic) (*ecdsa.PublicKey, error) {
	public, err := area.Contents()
	if err != nil {
		return nil, err
	}
	parameters, parametersErr := public.Parameters.ECCDetail()
	point, pointErr := public.Unique.ECC()
	if parametersErr != nil || pointErr != nil || parameters.CurveID != tpm2.TPMECCNistP256 {
		return nil, errors.New("it is not an ECDSA P-256 key")
	}
	const uncompressed = 4
	return ecdsa.ParseUncompressedPublicKey(elliptic.P256(), slices.Concat([]byte{uncompressed}, padded(point.X.Buffer), padded(point.Y.Buffer)))
}

// padded gives a big-endian number the size of a coordinate, if it is shorter.
func padded(number []byte) []byte {
	return append(make([]byte, max(0, coordinateSize-len(number))), number...)
}
