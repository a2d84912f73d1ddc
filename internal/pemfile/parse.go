package pemfile

import (
	"bytes"
	"crypto"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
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
// wants at least one certificate.
func ParseBundle(data []byte) (Contents, error) {
	contents, err := parse(data, nil)
	if err == nil && len(contents.Certificates) == 0 {
		return Contents{}, noCertificate()
	}
	return contents, err
}

func noCertificate() error {
	return formatError("no certificate: it is empty, or has no BEGIN CERTIFICATE block")
}

// parse passes over the keys if decodeKey is nil.
func parse(data []byte, decodeKey func(block) (crypto.Signer, error)) (Contents, error) {
	if len(data) > MaxSize {
		return Contents{}, tooLarge()
	}
	if err := refuseDER(data); err != nil {
		return Contents{}, err
	}
	text, err := Text(data)
	if err != nil || strings.ContainsRune(text, 0) {
		return Contents{}, formatError("not PEM text: it has zero bytes; save it as UTF-8, or as UTF-16 with a byte-order mark")
	}
	blocks, outside, err := split(text)
	if err != nil {
		return Contents{}, err
	}
	contents := Contents{Text: outside}
	for _, b := range blocks {
		if !strings.HasSuffix(b.label, "PRIVATE KEY") {
			err = contents.add(b)
		} else if decodeKey != nil {
			var key crypto.Signer
			key, err = decodeKey(b)
			contents.Keys = append(contents.Keys, key)
		}
		if err != nil {
			return Contents{}, err
		}
	}
	contents.Skipped = len(blocks) - len(contents.Certificates) - len(contents.Keys)
	return contents, nil
}

func (c *Contents) add(b block) error {
	switch {
	case b.label == "CERTIFICATE" || b.label == "X509 CERTIFICATE":
		cert, err := x509.ParseCertificate(b.der)
		if err != nil {
			return lineError(b.line, "the certificate is damaged: "+err.Error())
		}
		c.Certificates = append(c.Certificates, cert)
	case b.label == "PKCS7" || b.label == "CMS":
		return foreign(lineError(b.line, "this is PKCS #7; convert it with: openssl pkcs7 -print_certs -in FILE -out certs.pem"))
	case b.label == "TRUSTED CERTIFICATE":
		return foreign(lineError(b.line, "the certificate has OpenSSL trust settings; drop them with: openssl x509 -in FILE -out cert.pem"))
	case strings.HasSuffix(b.label, "CERTIFICATE"):
		return lineError(b.line, "the certificate has an unknown label; it should be BEGIN CERTIFICATE")
	}
	return nil
}

// refuseDER names the binary formats that people bring in place of PEM.
func refuseDER(data []byte) error {
	var outer asn1.RawValue
	if _, err := asn1.Unmarshal(data, &outer); err != nil || outer.Tag != asn1.TagSequence {
		return nil
	}
	if _, err := x509.ParseCertificates(data); err == nil {
		return foreign(formatError("a certificate in DER, not PEM; convert it with: openssl x509 -inform DER -in FILE -out cert.pem"))
	}
	const version3 = "\x02\x01\x03"
	switch {
	case parseKey(data) != nil:
		return foreign(formatError("a private key in DER, not PEM; convert it with: openssl pkey -inform DER -in FILE -out key.pem"))
	case isEncryptedKey(data):
		return foreign(formatError("an encrypted private key in DER; convert it with: openssl pkey -inform DER -in FILE -out plain.key"))
	case bytes.HasPrefix(outer.Bytes, []byte(version3)):
		return foreign(formatError("a PKCS #12 archive, not PEM; convert it with: openssl pkcs12 -nodes -in FILE -out pair.pem"))
	case bytes.HasPrefix(outer.Bytes, []byte{asn1.TagOID}):
		return foreign(formatError("PKCS #7 in DER, not PEM; convert it with: openssl pkcs7 -inform DER -print_certs -in FILE -out certs.pem"))
	}
	return nil
}

// isEncryptedKey looks for the shape of PKCS #8: an algorithm, then the secret.
func isEncryptedKey(der []byte) bool {
	var key struct {
		Algorithm pkix.AlgorithmIdentifier
		Secret    []byte
	}
	_, err := asn1.Unmarshal(der, &key)
	return err == nil
}
