package names

import (
	"crypto/x509"
	"crypto/x509/pkix"
	"slices"
	"strings"
)

// A Set is the sorted names of a certificate, each with its kind:
// "CN=node-1", "DNS:node-1.test", "IP:10.0.0.1", "URI:spiffe://a/b", "email:a@b.test".
// The store keeps Sets on disk, so these spellings are part of its format.
type Set []string

// Of returns the names in cert, which may be parsed or a template.
func Of(cert *x509.Certificate) Set {
	var set Set
	attributes := cert.Subject.Names
	if cert.Raw == nil {
		attributes = slices.Concat(cert.Subject.ToRDNSequence()...)
	}
	for _, attribute := range attributes {
		set = append(set, pkix.RDNSequence{{attribute}}.String())
	}
	for _, name := range cert.DNSNames {
		set = append(set, "DNS:"+strings.ToLower(strings.TrimSuffix(name, ".")))
	}
	for _, ip := range cert.IPAddresses {
		set = append(set, "IP:"+ip.String())
	}
	for _, uri := range cert.URIs {
		set = append(set, "URI:"+uri.String())
	}
	for _, address := range cert.EmailAddresses {
		set = append(set, "email:"+Email(address))
	}
	slices.Sort(set)
	return slices.Compact(set)
}

// Email lowers the case of the domain. The case of the mailbox may matter.
func Email(address string) string {
	at := strings.LastIndex(address, "@") + 1
	return address[:at] + strings.ToLower(address[at:])
}

// Without returns the names in s that are not in other.
func (s Set) Without(other Set) Set {
	return slices.DeleteFunc(slices.Clone(s), func(name string) bool { return slices.Contains(other, name) })
}

// Alternative returns the names in s that are not part of the subject.
func (s Set) Alternative() Set {
	return slices.DeleteFunc(slices.Clone(s), func(name string) bool {
		i := strings.IndexAny(name, ":=")
		return i < 0 || name[i] == '='
	})
}

func (s Set) String() string { return strings.Join(s, ", ") }
