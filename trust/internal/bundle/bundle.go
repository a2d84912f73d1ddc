// Package bundle has the set of CAs that travels from sources to targets.
package bundle

import (
	"bytes"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"time"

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
