// Package names gives each name in a certificate one spelling, so that names can be compared.
package names

import (
	"crypto/x509/pkix"
	"errors"
	"net/netip"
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
