package testpki

import (
	"crypto"
	"crypto/rand"
	"encoding/pem"
	"errors"
	"sync"
	"sync/atomic"
)

// A Vault is a keys.Provider whose keys cannot be exported. The zero Vault is ready to use.
type Vault struct {
	// Locked makes Generate fail.
	Locked atomic.Bool
	keys   sync.Map
}

// VaultBlock is the type of a Vault's PEM blocks.
const VaultBlock = "VAULT PRIVATE KEY"

type vaultKey struct {
	crypto.Signer
	handle string
}

// Generate returns a new key.
func (v *Vault) Generate() (crypto.Signer, error) {
	if v.Locked.Load() {
		return nil, errors.New("the vault is locked")
	}
	key := vaultKey{NewKey(), rand.Text()}
	v.keys.Store(key.handle, key)
	return key, nil
}

// Encode returns the key's handle.
func (v *Vault) Encode(key crypto.Signer) (*pem.Block, error) {
	if key, ours := key.(vaultKey); ours {
		return &pem.Block{Type: VaultBlock, Bytes: []byte(key.handle)}, nil
	}
	return nil, errors.ErrUnsupported
}

// Decode finds a key by its handle.
func (v *Vault) Decode(block *pem.Block) (crypto.Signer, error) {
	if block.Type != VaultBlock {
		return nil, errors.ErrUnsupported
	}
	if key, found := v.keys.Load(string(block.Bytes)); found {
		return key.(vaultKey), nil
	}
	return nil, errors.New("the vault does not have it")
}
