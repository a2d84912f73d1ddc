package pemfile

import (
	"crypto"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"errors"
	"fmt"
	"strings"

	"github.com/certrotor/certrotor/keys"
)

// Contents is what a PEM file holds, each part in the file's order.
type Contents struct {
	Certificates []*x509.Certificate
	Keys         []crypto.Signer
	// Text has the lines outside the blocks, trimmed, without the blank ones.
	Text []string
	// Skipped counts the blocks that were passed over.
	Skipped int
	// LeftOut names the whole certificates that Go cannot parse, or is nil. Only
	// [ParseBundle] leaves any out, and its caller must report them.
	LeftOut error
}

// Parse reads every certificate and private key in data. It passes over sound
// blocks of other kinds, such as EC PARAMETERS. Every error is a
// *FormatError, or a *KeyError.
func Parse(data []byte) (Contents, error) { return ParseWith(nil, data) }

// ParseWith is like Parse, but offers each key block to provider first, unless
// that is nil. A key that neither can read may be sound, and gives a *KeyError.
func ParseWith(provider keys.Provider, data []byte) (Contents, error) {
	return parse(data, func(b block) (crypto.Signer, error) { return decodeKey(provider, b) })
}

// ParseBundle is like Parse, but passes over private keys of any kind, and
// wants at least one certificate. One that is whole but that Go refuses, such as
// a root with a negative serial number, goes to [Contents.LeftOut].
func ParseBundle(data []byte) (Contents, error) {
	contents, err := parse(data, nil)
	switch {
	case err != nil || len(contents.Certificates) > 0:
		return contents, err
	case contents.LeftOut != nil:
		return Contents{}, formatError("no usable certificate: " + contents.LeftOut.Error())
	}
	return Contents{}, noCertificate()
}

func noCertificate() error {
	return formatError("no certificate: it is empty, or has no BEGIN CERTIFICATE block")
}

// maxNamed bounds the message about certificates that are left out.
const maxNamed = 10

// parse reads a bundle if decodeKey is nil.
func parse(data []byte, decodeKey func(block) (crypto.Signer, error)) (Contents, error) {
	if len(data) > MaxSize {
		return Contents{}, tooLarge()
	}
	text, err := decodeText(data)
	if err != nil {
		return Contents{}, err
	}
	blocks, outside, err := split(text)
	if err != nil {
		return Contents{}, err
	}
	contents := Contents{Text: outside}
	var refused []error
	for _, b := range blocks {
		if !strings.HasSuffix(b.label, "PRIVATE KEY") {
			err = contents.add(b)
		} else if decodeKey != nil {
			var key crypto.Signer
			key, err = decodeKey(b)
			contents.Keys = append(contents.Keys, key)
		}
		if err != nil && decodeKey == nil && isWholeCertificate(b) {
			refused, err = append(refused, err), nil
		}
		if err != nil {
			return Contents{}, err
		}
	}
	if len(refused) > maxNamed {
		refused = append(refused[:maxNamed], fmt.Errorf("and %d more", len(refused)-maxNamed))
	}
	contents.LeftOut = errors.Join(refused...)
	contents.Skipped = len(blocks) - len(contents.Certificates) - len(contents.Keys)
	return contents, nil
}

func (c *Contents) add(b block) error {
	if err := refuseBlock(b); err != nil || !b.isCertificate() {
		return err
	}
	cert, err := x509.ParseCertificate(b.der)
	if err == nil {
		c.Certificates = append(c.Certificates, cert)
		return nil
	}
	if subject, rest, ok := outline(b.der); ok && len(rest) == 0 {
		return lineError(b.line, fmt.Sprintf("Go cannot parse the certificate %.200q: %v", subject, err))
	}
	return lineError(b.line, "the certificate is damaged: "+err.Error())
}

func (b block) isCertificate() bool { return b.label == "CERTIFICATE" || b.label == "X509 CERTIFICATE" }

func isWholeCertificate(b block) bool {
	_, rest, ok := outline(b.der)
	return b.isCertificate() && ok && len(rest) == 0
}

// outline reads a certificate's structure without judging its fields.
func outline(der []byte) (subject string, rest []byte, ok bool) {
	var cert struct {
		Signed struct {
			Version                                           int `asn1:"optional,explicit,tag:0"`
			Serial, Algorithm, Issuer, Validity, Subject, Key asn1.RawValue
		}
		Algorithm asn1.RawValue
		Signature asn1.BitString
	}
	rest, err := asn1.Unmarshal(der, &cert)
	var name pkix.RDNSequence
	_, _ = asn1.Unmarshal(cert.Signed.Subject.FullBytes, &name)
	return name.String(), rest, err == nil
}
