// Package chain finds a certificate's intermediates, and says for how long a peer accepts it with them.
package chain

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"slices"
	"time"
)

// longestPath bounds the work on a hostile chain. Real ones have two or three links.
const longestPath = 8

// Leaf returns a copy of the pair's leaf whose NotBefore and NotAfter are those of [Effective].
func Leaf(pair *tls.Certificate) *x509.Certificate { return Effective(pair.Leaf, Intermediates(pair)) }

// Intermediates returns the certificates after the leaf that Go can parse. The pair may be nil.
func Intermediates(pair *tls.Certificate) (all []*x509.Certificate) {
	for i := 1; pair != nil && i < len(pair.Certificate); i++ {
		if cert, err := x509.ParseCertificate(pair.Certificate[i]); err == nil {
			all = append(all, cert)
		}
	}
	return all
}

// Pool is never nil, so that it cannot stand for the system's roots.
func Pool(certs []*x509.Certificate) *x509.CertPool {
	pool := x509.NewCertPool()
	for _, cert := range certs {
		pool.AddCert(cert)
	}
	return pool
}

// LastEnd returns the expiry of the longest-lived of at least one certificate.
func LastEnd(certs []*x509.Certificate) time.Time { return slices.MaxFunc(certs, byEnd).NotAfter }

func byEnd(a, b *x509.Certificate) int { return a.NotAfter.Compare(b.NotAfter) }

// Effective returns leaf with its validity cut to that of the intermediates
// above it, or leaf itself if they cut nothing.
//
// Of several certificates for one issuer, the one that lasts longest counts. A
// root does not count, since a peer uses its own copy, and neither does a
// certificate that is not on the leaf's path.
func Effective(leaf *x509.Certificate, others []*x509.Certificate) *x509.Certificate {
	notBefore, notAfter := leaf.NotBefore, leaf.NotAfter
	for child, links := leaf, 0; links < longestPath && !isRoot(child); links++ {
		issuers := slices.DeleteFunc(slices.Clone(others), func(parent *x509.Certificate) bool { return !names(child, parent) })
		if len(issuers) == 0 || slices.ContainsFunc(issuers, isRoot) {
			break
		}
		child = slices.MaxFunc(issuers, byEnd)
		notBefore = slices.MaxFunc([]time.Time{notBefore, child.NotBefore}, time.Time.Compare)
		notAfter = slices.MinFunc([]time.Time{notAfter, child.NotAfter}, time.Time.Compare)
	}
	if notBefore.Equal(leaf.NotBefore) && notAfter.Equal(leaf.NotAfter) {
		return leaf
	}
	cut := *leaf
	cut.NotBefore, cut.NotAfter = notBefore, notAfter
	return &cut
}

// Complete returns pair with the valid intermediates among cas that its chain lacks, or pair itself if
// there are none. It stops at an issuer whose root is among cas, since whoever trusts those needs no more.
func Complete(pair *tls.Certificate, cas []*x509.Certificate, now time.Time) *tls.Certificate {
	if len(cas) == 0 {
		return pair
	}
	child, err := x509.ParseCertificate(pair.Certificate[len(pair.Certificate)-1])
	for err == nil && len(pair.Certificate) < longestPath && !isRoot(child) {
		issuers := slices.DeleteFunc(slices.Clone(cas), func(ca *x509.Certificate) bool {
			return !names(child, ca) || now.Before(ca.NotBefore) || now.After(ca.NotAfter)
		})
		if slices.ContainsFunc(issuers, isRoot) {
			break
		}
		issuers = slices.DeleteFunc(issuers, func(ca *x509.Certificate) bool {
			return slices.ContainsFunc(pair.Certificate, func(der []byte) bool { return bytes.Equal(der, ca.Raw) }) || child.CheckSignatureFrom(ca) != nil
		})
		if len(issuers) == 0 {
			break
		}
		child = slices.MaxFunc(issuers, byEnd)
		longer := *pair
		longer.Certificate = append(slices.Clip(pair.Certificate), child.Raw)
		pair = &longer
	}
	return pair
}

// EndsIn reports whether one of cas has signed a certificate of pair's chain. It ignores the dates.
func EndsIn(pair *tls.Certificate, cas []*x509.Certificate) bool {
	return slices.ContainsFunc(append(Intermediates(pair), pair.Leaf), func(child *x509.Certificate) bool {
		return slices.ContainsFunc(cas, func(ca *x509.Certificate) bool { return names(child, ca) && child.CheckSignatureFrom(ca) == nil })
	})
}

// Path returns cert, and then each issuer above it that cas has.
// Of several certificates for one issuer, the one that lasts longest counts.
func Path(cert *x509.Certificate, cas []*x509.Certificate) []*x509.Certificate {
	path := []*x509.Certificate{cert}
	for child := cert; len(path) <= longestPath && !isRoot(child); path = append(path, child) {
		issuers := slices.DeleteFunc(slices.Clone(cas), func(ca *x509.Certificate) bool { return !names(child, ca) })
		if len(issuers) == 0 {
			break
		}
		child = slices.MaxFunc(issuers, byEnd)
	}
	return path
}

// FirstToEnd returns the CA on leaf's [Path] that expires first, or nil if cas has none.
func FirstToEnd(leaf *x509.Certificate, cas []*x509.Certificate) *x509.Certificate {
	if above := Path(leaf, cas)[1:]; len(above) > 0 {
		return slices.MinFunc(above, byEnd)
	}
	return nil
}

// Notice leaves time to replace a CA.
const Notice = 90 * 24 * time.Hour

// NearsItsEnd is true within [Notice], in the last fifth of a certificate's life.
func NearsItsEnd(cert *x509.Certificate) bool {
	return time.Until(cert.NotAfter) < min(Notice, cert.NotAfter.Sub(cert.NotBefore)/5)
}

// LastToEnd returns the longest-lived CA of a bundle if every one [NearsItsEnd], and else nil.
func LastToEnd(bundle []*x509.Certificate) *x509.Certificate {
	if len(bundle) == 0 || slices.ContainsFunc(bundle, func(ca *x509.Certificate) bool { return !NearsItsEnd(ca) }) {
		return nil
	}
	return slices.MaxFunc(bundle, byEnd)
}

// IsSelfSigned reports whether a chain brings its own root.
func IsSelfSigned(certs []*x509.Certificate) bool { return slices.ContainsFunc(certs, isRoot) }

// names reports whether child names parent as its issuer.
func names(child, parent *x509.Certificate) bool {
	keyIDsDiffer := len(child.AuthorityKeyId) > 0 && len(parent.SubjectKeyId) > 0 && !bytes.Equal(child.AuthorityKeyId, parent.SubjectKeyId)
	return bytes.Equal(child.RawIssuer, parent.RawSubject) && !keyIDsDiffer
}

func isRoot(cert *x509.Certificate) bool { return names(cert, cert) }
