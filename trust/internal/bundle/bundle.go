// Package bundle has the set of CAs that travels from sources to targets.
package bundle

import (
	"bytes"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/certrotor/certrotor/internal/chain"
	"github.com/certrotor/certrotor/internal/pemfile"
)

// A Bundle is at least one certificate, without duplicates. It never changes.
type Bundle struct {
	CAs []*x509.Certificate
	// Text is the PEM for file targets.
	Text []byte
	// NotAfter is the expiry of the longest-lived CA.
	NotAfter time.Time
	// LeftOut names the certificates that Go cannot parse, or is nil.
	LeftOut error
}

// Synced describes a target that holds a Bundle.
type Synced struct {
	Wrote bool
	// Due, unless zero, is when an overlap ends.
	Due time.Time
	// Held has the CAs of each caBundle field.
	Held [][]*x509.Certificate
}

// Parse reads PEM, and keeps its text if that is safe to copy.
func Parse(data []byte) (*Bundle, error) {
	contents, err := pemfile.ParseBundle(data)
	if err != nil {
		return nil, err
	}
	b := of(contents.Certificates, contents.LeftOut)
	if len(b.CAs) == len(contents.Certificates) && isClean(data, contents) {
		b.Text = bytes.Clone(data)
	}
	return b, nil
}

func of(certs []*x509.Certificate, leftOut error) *Bundle {
	seen := map[string]bool{}
	certs = slices.DeleteFunc(slices.Clone(certs), func(cert *x509.Certificate) (repeated bool) {
		repeated, seen[string(cert.Raw)] = seen[string(cert.Raw)], true
		return repeated
	})
	return &Bundle{CAs: certs, Text: pemfile.EncodeBundle(certs), NotAfter: chain.LastEnd(certs), LeftOut: leftOut}
}

// Merge keeps the order of the parts, and a single part as it is.
func Merge(parts []*Bundle) *Bundle {
	if len(parts) == 1 {
		return parts[0]
	}
	var certs []*x509.Certificate
	var leftOut []error
	for _, part := range parts {
		certs, leftOut = append(certs, part.CAs...), append(leftOut, part.LeftOut)
	}
	return of(certs, errors.Join(leftOut...))
}

// Check says why b must not replace what a target holds, or returns nil.
func (b *Bundle) Check() error {
	switch {
	case time.Now().After(b.NotAfter):
		return fmt.Errorf("every CA has expired, the last at %s", b.NotAfter.Format(time.RFC3339))
	case len(b.Text) > pemfile.MaxSize:
		return errors.New("the merged bundle is larger than the limit of 4 MiB")
	}
	return nil
}

// Has reports whether cert is one of the CAs.
func (b *Bundle) Has(cert *x509.Certificate) bool { return slices.ContainsFunc(b.CAs, cert.Equal) }

// Equal compares the text. Other may be nil.
func (b *Bundle) Equal(other *Bundle) bool { return other != nil && bytes.Equal(b.Text, other.Text) }

// isClean reports whether data can be copied as it is: it holds certificates
// and remarks alone, and Go's own reader, which the kubelet uses, finds them all.
func isClean(data []byte, contents pemfile.Contents) bool {
	if contents.Skipped > 0 || bytes.HasPrefix(data, []byte("\ufeff")) || slices.ContainsFunc(contents.Text, mayBeKey) {
		return false
	}
	for _, cert := range contents.Certificates {
		var block *pem.Block
		block, data = pem.Decode(data)
		if !IsCertificate(block) || !bytes.Equal(block.Bytes, cert.Raw) {
			return false
		}
	}
	return true
}

// IsCertificate applies the test of [x509.CertPool.AppendCertsFromPEM].
func IsCertificate(block *pem.Block) bool {
	return block != nil && block.Type == "CERTIFICATE" && len(block.Headers) == 0
}

// mayBeKey reports whether a line outside the blocks could be part of a key in
// base64 or hex. The shortest, 32 bytes, takes 43 characters.
func mayBeKey(line string) bool {
	if strings.Contains(strings.ToLower(line), "fingerprint") {
		line = strings.ReplaceAll(line, ":", " ")
	}
	run := 0
	for _, r := range line {
		switch {
		case r == '-' || r == '_':
			// These are in a JSON web key, but also in a ruler.
		case unicode.IsLetter(r) || unicode.IsDigit(r) || strings.ContainsRune("+/:", r):
			run++
		default:
			run = 0
		}
		if run == 32 {
			return true
		}
	}
	return false
}
