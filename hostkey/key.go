// Package hostkey lets a host prove who it is with a key of its own.
//
// A [Prover] adds a signature by that key to each request for a client
// certificate, and an approver that has pinned the key checks it with [Verify].
// No shared secret can then become the host, and an expired certificate does
// not strand it. docs/proof.md has the format.
package hostkey

import (
	"cmp"
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"

	"golang.org/x/crypto/ssh"

	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/keys"
)

// CheckKey reports whether key can be a host key.
func CheckKey(key crypto.PublicKey) error {
	switch key := key.(type) {
	case ed25519.PublicKey:
		return nil
	case *ecdsa.PublicKey:
		if key.Params().BitSize >= 256 {
			return nil
		}
	case *rsa.PublicKey:
		if bits := key.N.BitLen(); 2048 <= bits && bits <= 8192 {
			return nil
		}
	}
	return errors.New("a host key must be Ed25519, ECDSA P-256 or stronger, or RSA of 2048 to 8192 bits")
}

// Load reads a private key in PEM or in OpenSSH's format, such as /etc/ssh/ssh_host_ed25519_key.
// On Windows it refuses a key that other users can read, and a folder that they can change.
func Load(path string) (crypto.Signer, error) {
	data, err := pemfile.ReadFile(path)
	if err := cmp.Or(disk.CheckFolder(filepath.Dir(path)), err, disk.CheckKeyFile(path)); err != nil {
		return nil, fmt.Errorf("host key: %w", err)
	}
	contents, err := pemfile.ParseWith(openSSH{}, data)
	switch {
	case err != nil:
	case len(contents.Keys) == 0:
		err = errors.New("it holds no private key; name the key itself, not its .pub file or a certificate")
	case len(contents.Keys) > 1:
		err = errors.New("it holds several private keys; keep one")
	default:
		err = CheckKey(contents.Keys[0].Public())
	}
	if err != nil {
		return nil, fmt.Errorf("host key %s: %w", path, err)
	}
	return contents.Keys[0], nil
}

// LoadOrCreate is like [Load], but first makes an ECDSA P-256 key if there is no file.
// It never replaces a file, so callers that race get the same key.
func LoadOrCreate(path string) (crypto.Signer, error) {
	if key, err := Load(path); !errors.Is(err, fs.ErrNotExist) {
		return key, err
	}
	if err := create(path); err != nil && !errors.Is(err, fs.ErrExist) {
		return nil, fmt.Errorf("make the host key %s: %w", path, err)
	}
	return Load(path)
}

func create(path string) error {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return err
	}
	text, err := pemfile.EncodeKey(key)
	if err != nil {
		return err
	}
	if err := disk.MkdirAllMasked(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	return disk.Writer{}.WriteNew(path, text, 0o600)
}

// openSSH decodes the one block that pemfile does not. Nothing else of the Provider is called.
type openSSH struct{ keys.Provider }

func (openSSH) Decode(block *pem.Block) (crypto.Signer, error) {
	if block.Type != "OPENSSH PRIVATE KEY" {
		return nil, errors.ErrUnsupported
	}
	key, err := ssh.ParseRawPrivateKey(pem.EncodeToMemory(block))
	if errors.As(err, new(*ssh.PassphraseMissingError)) {
		return nil, errors.New("the key has a passphrase; remove it with: ssh-keygen -p -N '' -f FILE")
	}
	signer, ok := key.(crypto.Signer)
	if err != nil || !ok {
		return nil, errors.New("the key is damaged, or is not an Ed25519, ECDSA or RSA key")
	}
	return signer, nil
}
