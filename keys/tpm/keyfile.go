package tpm

import (
	"crypto"
	"encoding/asn1"
	"encoding/pem"
	"errors"
	"fmt"

	"github.com/google/go-tpm/tpm2"
)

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
