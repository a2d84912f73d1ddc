package fleet

import (
	"bytes"
	"crypto/sha256"
	"crypto/x509"
	"encoding/hex"
	"slices"
)

// KeyID tells CAs apart, since a new one often has the old one's name. It is
// the start of the SHA-256 of the public key.
func KeyID(ca *x509.Certificate) string {
	sum := sha256.Sum256(ca.RawSubjectPublicKeyInfo)
	return hex.EncodeToString(sum[:10])
}

// declaredID stands in for the KeyID of an issuer whose certificate the node does not have.
func declaredID(keyIdentifier []byte) string {
	return "id:" + hex.EncodeToString(keyIdentifier[:min(len(keyIdentifier), 32)])
}

// issuerKeys follows the signatures up from leaf, as far as the known certificates go.
func issuerKeys(leaf *x509.Certificate, known []*x509.Certificate) (keys []string) {
	const longestPath = 4
	for child := leaf; len(keys) < longestPath; {
		i := slices.IndexFunc(known, func(parent *x509.Certificate) bool {
			return bytes.Equal(child.RawIssuer, parent.RawSubject) && child.CheckSignatureFrom(parent) == nil
		})
		if i < 0 && len(child.AuthorityKeyId) > 0 {
			return append(keys, declaredID(child.AuthorityKeyId))
		}
		if i < 0 || slices.Contains(keys, KeyID(known[i])) {
			break
		}
		child, keys = known[i], append(keys, KeyID(known[i]))
	}
	return keys
}

// CAs are the certificates of a file that the operator names.
type CAs []*x509.Certificate

func (cas CAs) keyIDs() (ids []string) {
	for _, ca := range cas {
		ids = append(ids, KeyID(ca))
	}
	return ids
}

// asIssuers returns each form in which the CAs can appear among IssuerKeys.
func (cas CAs) asIssuers() []string {
	ids := cas.keyIDs()
	for _, ca := range cas {
		if len(ca.SubjectKeyId) > 0 {
			ids = append(ids, declaredID(ca.SubjectKeyId))
		}
	}
	return ids
}

func (c Certificate) issuedBy(issuers []string) bool {
	return slices.ContainsFunc(c.IssuerKeys, func(key string) bool { return slices.Contains(issuers, key) })
}
