package tpm

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"errors"
	"slices"

	"github.com/google/go-tpm/tpm2"
)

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
