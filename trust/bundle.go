package trust

import (
	"bytes"
	"crypto/x509"
	"slices"

	"github.com/certrotor/certrotor/internal/pemfile"
)

// A bundle is at least one certificate, without duplicates. It never changes.
type bundle struct {
	cas []*x509.Certificate
	// text is the PEM for file targets.
	text []byte
}

func parseBundle(data []byte) (*bundle, error) {
	contents, err := pemfile.ParseBundle(data)
	if err != nil {
		return nil, err
	}
	b := newBundle(contents.Certificates)
	if len(b.cas) == len(contents.Certificates) && isClean(data, contents) {
		b.text = bytes.Clone(data)
	}
	return b, nil
}

func newBundle(certs []*x509.Certificate) *bundle {
	b, seen := new(bundle), map[string]bool{}
	for _, cert := range certs {
		if !seen[string(cert.Raw)] {
			seen[string(cert.Raw)] = true
			b.cas = append(b.cas, cert)
			b.text = append(b.text, pemfile.EncodeCertificates(cert.Raw)...)
		}
	}
	return b
}

// merge keeps the order of the parts, and a single part as it is.
func merge(parts []*bundle) *bundle {
	if len(parts) == 1 {
		return parts[0]
	}
	var certs []*x509.Certificate
	for _, part := range parts {
		certs = append(certs, part.cas...)
	}
	return newBundle(certs)
}

func (b *bundle) has(cert *x509.Certificate) bool { return slices.ContainsFunc(b.cas, cert.Equal) }

func (b *bundle) equal(other *bundle) bool { return other != nil && bytes.Equal(b.text, other.text) }
