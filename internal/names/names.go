// Package names gives each name in a certificate one spelling, so that names can be compared.
package names

import (
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"net/netip"
	"slices"
	"strings"
)

// An Address is an IP or a DNS name in its one spelling. Exactly one field is set.
type Address struct {
	IP  netip.Addr
	DNS string
}

func (a Address) String() string {
	if a.IP.IsValid() {
		return a.IP.String()
	}
	return a.DNS
}

// ParseAddress reads an entry of a Node's status. Whatever looks like an IP but
// is not a usable one is an error, never a DNS name. So is a wildcard.
func ParseAddress(text string) (Address, error) {
	text = strings.TrimSuffix(strings.TrimSpace(text), ".")
	ip, err := netip.ParseAddr(text)
	switch {
	case err != nil:
		name, err := HostName(text)
		return Address{DNS: name}, err
	case ip.Zone() != "":
		return Address{}, errors.New("a certificate cannot hold an IPv6 zone")
	case ip.Unmap().IsUnspecified() || ip.IsMulticast():
		return Address{}, errors.New("not the address of one host")
	}
	return Address{IP: ip.Unmap()}, nil
}

// HostName checks a DNS name, and returns it in lower case without a final dot.
// It takes what Kubernetes takes as a Node's name, such as 100234 or a label of
// 64 characters, except four numbers: some programs read 010.0.0.1 as an IP.
func HostName(text string) (string, error) {
	text = strings.TrimSuffix(text, ".")
	labels := strings.Split(text, ".")
	valid := len(text) <= 253 && (len(labels) != 4 || strings.Trim(text, ".0123456789") != "")
	for _, label := range labels {
		valid = valid && label != "" && label == strings.Trim(label, "-") &&
			!strings.ContainsFunc(label, func(r rune) bool { return !isHostRune(r) })
	}
	if !valid {
		return "", errors.New("neither an IP address nor a valid DNS name")
	}
	return strings.ToLower(text), nil
}

// Node returns a Node's name, as typed or as the host gives it, in the API's spelling. It does not check it.
func Node(text string) string {
	return strings.ToLower(strings.TrimSuffix(strings.TrimSpace(text), "."))
}

func isHostRune(r rune) bool {
	return 'a' <= r && r <= 'z' || 'A' <= r && r <= 'Z' || '0' <= r && r <= '9' || r == '-' || r == '_'
}

// NodeUser, followed by a Node's name, is that node's user and the common name of its certificates.
const NodeUser = "system:node:"

// NodeOf returns the node that a subject names, or "".
func NodeOf(subject pkix.Name) string {
	if name, isNode := strings.CutPrefix(subject.CommonName, NodeUser); isNode {
		return name
	}
	return ""
}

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
