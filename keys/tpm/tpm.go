// Package tpm keeps keys in a TPM 2.0, from which they cannot be copied.
//
// A [Device] is a [keys.Provider] for the keys of certificates, and also has a
// host key. All keys are ECDSA P-256, and all are a [keys.Checker]. The TPM is
// open only during an operation, and keeps no object of ours between two.
//
// # The keys
//
// The host key is a primary key of the endorsement hierarchy, whose seed outlasts a clear. This derives the same key:
//
//	printf '\024\000certrotor host key 1' >unique
//	tpm2_createprimary -C e -G ecc256:null:null -u unique -f pem -o host.pem \
//	  -a 'fixedtpm|fixedparent|sensitivedataorigin|userwithauth|noda|sign'
//
// A certificate's key has the same attributes, and no password or policy. Its parent is the owner hierarchy's
// P-256 storage key with an empty unique field, as OpenSSL's provider derives it, or else the key at 0x81000001.
//
// A parent without noDA counts wrong passwords and power cuts towards the lockout of the whole TPM. One that has
// worked is used while the TPM's count of failures is at most half of its limit, and any other while the count is zero.
package tpm

import (
	"cmp"
	"crypto"
	"encoding/asn1"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"math/big"
	"net"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/google/go-tpm/tpm2"
	"github.com/google/go-tpm/tpm2/transport"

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

// A session is one operation's use of the TPM. Each object that it loads is flushed at its end.
type session struct {
	tpm    transport.TPM
	chip   *chip
	loaded []tpm2.TPMHandle
}

func (s *session) hold(handle tpm2.TPMHandle, name tpm2.TPM2BName) tpm2.NamedHandle {
	s.loaded = append(s.loaded, handle)
	return tpm2.NamedHandle{Handle: handle, Name: name}
}

func (s *session) flush() {
	for _, handle := range s.loaded {
		_, _ = tpm2.FlushContext{FlushHandle: handle}.Execute(s.tpm)
	}
	s.loaded = nil
}

// holdLeftovers takes over the objects that a killed process of ours left. A TPM
// may have only three slots, and without a resource manager nothing else frees them.
func (s *session) holdLeftovers() {
	listed, err := tpm2.GetCapability{Capability: tpm2.TPMCapHandles, Property: uint32(tpm2.TPMHTTransient) << 24, PropertyCount: 64}.Execute(s.tpm)
	if err != nil {
		return
	}
	handles, err := listed.CapabilityData.Data.Handles()
	if err != nil {
		return
	}
	for _, handle := range handles.Handle {
		if object, err := (tpm2.ReadPublic{ObjectHandle: handle}).Execute(s.tpm); err == nil && hasOurTemplate(object.OutPublic) {
			s.hold(handle, object.Name)
		}
	}
}

func (s *session) primary(hierarchy tpm2.TPMHandle, template tpm2.TPMTPublic) (tpm2.NamedHandle, tpm2.TPM2BPublic, error) {
	created, err := tpm2.CreatePrimary{PrimaryHandle: hierarchy, InPublic: tpm2.New2B(template)}.Execute(s.tpm)
	if refusesPassword(err) {
		err = errPassword
	}
	if err != nil {
		return tpm2.NamedHandle{}, tpm2.TPM2BPublic{}, err
	}
	return s.hold(created.ObjectHandle, created.Name), created.OutPublic, nil
}

type loader func(*session) (tpm2.NamedHandle, error)

func (d Device) check(load loader) error {
	return d.use(func(s *session) error { _, err := load(s); return err })
}

func (d Device) sign(load loader, digest []byte) (der []byte, err error) {
	// ECDSA on P-256 takes the first 256 bits of any hash, so each can pass for SHA-256, which every TPM has.
	digest = padded(digest[:min(len(digest), coordinateSize)])
	err = d.use(func(s *session) error {
		key, err := load(s)
		if err != nil {
			return err
		}
		signed, err := tpm2.Sign{
			KeyHandle: key, Digest: tpm2.TPM2BDigest{Buffer: digest},
			InScheme:   tpm2.TPMTSigScheme{Scheme: tpm2.TPMAlgECDSA, Details: tpm2.NewTPMUSigScheme(tpm2.TPMAlgECDSA, &tpm2.TPMSSchemeHash{HashAlg: tpm2.TPMAlgSHA256})},
			Validation: tpm2.TPMTTKHashCheck{Tag: tpm2.TPMSTHashCheck},
		}.Execute(s.tpm)
		if err != nil {
			return fmt.Errorf("sign: %w", err)
		}
		signature, err := signed.Signature.Signature.ECDSA()
		if err != nil {
			return err
		}
		der, err = asn1.Marshal([]*big.Int{new(big.Int).SetBytes(signature.SignatureR.Buffer), new(big.Int).SetBytes(signature.SignatureS.Buffer)})
		return err
	})
	return der, err
}

// patience limits the wait for a turn, and for a socket's answers. The kernel limits a device's.
const patience = 10 * time.Second

// A chip is what this process knows of one TPM.
type chip struct {
	// turn is held during an operation, because a TPM does one thing at a time. It guards the rest.
	turn chan struct{}
	// acceptsEmpty tells, by a persistent parent's name, how it answered the empty password.
	acceptsEmpty map[string]bool
}

// chips has a *chip for each path.
var chips sync.Map

func (d Device) use(operation func(*session) error) error {
	path := cmp.Or(d.Path, DefaultPath)
	stored, _ := chips.LoadOrStore(path, &chip{turn: make(chan struct{}, 1), acceptsEmpty: map[string]bool{}})
	chip := stored.(*chip)
	select {
	case chip.turn <- struct{}{}:
		defer func() { <-chip.turn }()
	case <-time.After(patience):
		return explain(path, os.ErrDeadlineExceeded)
	}
	tpm, err := open(path)
	if err != nil {
		return explain(path, err)
	}
	defer func() { _ = tpm.Close() }()
	s := &session{tpm: tpm, chip: chip}
	defer s.flush()
	err = operation(s)
	if errors.Is(err, tpm2.TPMRCObjectMemory) {
		s.flush()
		s.holdLeftovers()
		s.flush()
		err = operation(s)
	}
	return explain(path, err)
}

func open(path string) (transport.TPMCloser, error) {
	info, err := os.Stat(path)
	switch {
	case err != nil:
		return nil, err
	case info.Mode()&fs.ModeSocket != 0:
		return dial(path)
	case info.Mode()&fs.ModeCharDevice == 0:
		return nil, errors.New("it is neither a device nor a socket")
	}
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	return resender{transport.FromReadWriteCloser(file)}, nil
}

func dial(path string) (transport.TPMCloser, error) {
	conn, err := net.DialTimeout("unix", path, patience)
	if err != nil {
		return nil, err
	}
	tpm := resender{transport.FromReadWriteCloser(conn)}
	// swtpm serves one connection at a time, and later runs the command of one that
	// gave up waiting. So the command that waits is one that loads nothing.
	_ = conn.SetDeadline(time.Now().Add(patience))
	if _, err := (tpm2.GetRandom{BytesRequested: 1}).Execute(tpm); err != nil {
		_ = conn.Close()
		return nil, err
	}
	_ = conn.SetDeadline(time.Now().Add(patience))
	return tpm, nil
}

// A resender sends a command again for as long as the TPM asks for that, within half of the patience.
type resender struct{ transport.TPMCloser }

func (r resender) Send(command []byte) ([]byte, error) {
	const codeOffset, headerSize = 6, 10
	deadline := time.Now().Add(patience / 2)
	for pause := time.Millisecond; ; pause = min(2*pause, 100*time.Millisecond) {
		response, err := r.TPMCloser.Send(command)
		if err != nil {
			return nil, err
		}
		// When go-tpm tires of TPM_RC_RETRY, it returns neither a response nor an error.
		code := tpm2.TPMRCRetry
		if len(response) >= headerSize {
			code = tpm2.TPMRC(binary.BigEndian.Uint32(response[codeOffset:]))
		}
		if code != tpm2.TPMRCRetry && code != tpm2.TPMRCYielded && code != tpm2.TPMRCTesting {
			return response, nil
		}
		if time.Now().After(deadline) {
			return nil, code
		}
		time.Sleep(pause)
	}
}

// explain names the TPM, and what an operator can do about the error.
func explain(path string, err error) error {
	is := func(causes ...error) bool {
		return slices.ContainsFunc(causes, func(cause error) bool { return errors.Is(err, cause) })
	}
	switch {
	case err == nil:
		return nil
	case is(fs.ErrNotExist, syscall.ECONNREFUSED, syscall.ENODEV):
		return fmt.Errorf("the TPM %s is missing; turn it on, or name another: %w", path, err)
	case is(fs.ErrPermission):
		return fmt.Errorf("the TPM %s is closed to this user; add the user to its group, usually tss: %w", path, err)
	case is(os.ErrDeadlineExceeded, syscall.EBUSY, syscall.EAGAIN, tpm2.TPMRCRetry, tpm2.TPMRCYielded, tpm2.TPMRCTesting, tpm2.TPMRCObjectMemory):
		return fmt.Errorf("the TPM %s is busy with another program; share it through %s: %w", path, DefaultPath, err)
	case is(tpm2.TPMRCLockout):
		return fmt.Errorf("the TPM %s is locked out after wrong passwords; wait, or reset the lockout: %w", path, err)
	case is(tpm2.TPMRCInitialize):
		return fmt.Errorf("the TPM %s has not been started; give swtpm --flags not-need-init,startup-clear: %w", path, err)
	}
	return fmt.Errorf("the TPM %s: %w", path, err)
}
