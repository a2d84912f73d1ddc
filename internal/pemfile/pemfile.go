// Package pemfile reads certificates and keys from PEM as people save it, and
// writes them in one clean form. Unlike encoding/pem it never skips a damaged
// block. Its errors never quote the input, which may hold a key.
package pemfile

import (
	"crypto"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/keys"
)

// MaxSize is the largest input, in bytes.
const MaxSize = 4 << 20

// ReadFile returns the bytes of a regular file of at most MaxSize bytes.
// Content that cannot be PEM is a *FormatError.
func ReadFile(path string) ([]byte, error) {
	// Opening a pipe would block, so look first.
	info, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	if !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s: %w", path, foreign(formatError("not a regular file")))
	}
	file, err := disk.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	data, err := io.ReadAll(io.LimitReader(file, MaxSize+1))
	if err == nil && len(data) > MaxSize {
		return nil, fmt.Errorf("%s: %w", path, tooLarge())
	}
	return data, err
}

// ReadText is [ReadFile], and then [Text].
func ReadText(path string) (string, error) {
	data, err := ReadFile(path)
	if err != nil {
		return "", err
	}
	return Text(data)
}

// A FormatError says that the content is at fault, and not the disk.
type FormatError struct {
	message string
	foreign bool
}

func (e *FormatError) Error() string { return e.message }

// IsForeign reports whether err is about something other than plain PEM, such
// as DER or an encrypted key. A file that is still being written never is.
func IsForeign(err error) bool {
	format, ok := errors.AsType[*FormatError](err)
	_, otherKey := errors.AsType[*KeyError](err)
	return ok && format.foreign || otherKey
}

func formatError(message string) *FormatError { return &FormatError{message: message} }

func foreign(err *FormatError) error {
	err.foreign = true
	return err
}

func lineError(line int, message string) *FormatError {
	return formatError(fmt.Sprintf("line %d: %s", line, message))
}

func tooLarge() error { return foreign(formatError("larger than the limit of 4 MiB")) }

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

// The object identifier that a PKCS #7 file with certificates starts with.
const signedData = "\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x07"

// decodeText returns data as text, or says that it is none.
func decodeText(data []byte) (string, error) {
	// A long ASN.1 sequence starts with a byte that no text has after "0".
	if len(data) > 1 && data[0] == 0x30 && data[1] >= 0x80 {
		return "", foreign(formatError("it is in DER, not PEM; convert a certificate with: openssl x509 -inform DER -in FILE, " +
			"a key with openssl pkey, and an archive with openssl pkcs12 or pkcs7"))
	}
	text, err := Text(data)
	// The last two are a marker's dashes in UTF-8 or in the other byte order, read as UTF-16.
	if err != nil || strings.Contains(text, "\x00") || strings.Contains(text, "\u2d2d\u2d2d") || strings.Contains(text, "\u2d00\u2d00") {
		return "", formatError("not PEM text: all or a part of it is binary, in another encoding, or was never written; save it as PEM in UTF-8")
	}
	return text, nil
}

// refuseBlock names the blocks that hold certificates in another form, which must not be passed over.
func refuseBlock(b block) error {
	switch {
	// Windows labels PKCS #7 as CERTIFICATE.
	case strings.HasPrefix(b.label, "PKCS") || b.label == "CMS" || strings.Contains(string(b.der[:min(len(b.der), 16)]), signedData):
		return foreign(lineError(b.line, "this is PKCS #7 or PKCS #12; convert this block with openssl pkcs7 -print_certs, or openssl pkcs12"))
	case b.label == "TRUSTED CERTIFICATE":
		return foreign(lineError(b.line, "the certificate has OpenSSL trust settings, which can also forbid a CA; "+
			"to trust every certificate in the file, convert it with: openssl storeutl -certs -out certs.pem FILE"))
	case strings.HasSuffix(b.label, "CERTIFICATE") && !b.isCertificate():
		return lineError(b.line, "the certificate has an unknown label; it should be BEGIN CERTIFICATE")
	}
	return nil
}
