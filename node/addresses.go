package node

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/names"
)

// Addresses picks names from Node.status.addresses. The zero value takes them all.
type Addresses struct {
	// Types, if any, are the only types to take, in any letter case.
	Types []corev1.NodeAddressType
	// CIDRs, if any, hold the only IPs to take. They do not restrict DNS names.
	CIDRs []netip.Prefix
	// Extra are DNS names and IPs to add, whatever the Node says.
	Extra []string
}

func addressTypes() []corev1.NodeAddressType {
	return []corev1.NodeAddressType{corev1.NodeHostName, corev1.NodeInternalIP, corev1.NodeExternalIP, corev1.NodeInternalDNS, corev1.NodeExternalDNS}
}

func hasType(types []corev1.NodeAddressType, kind corev1.NodeAddressType) bool {
	return slices.ContainsFunc(types, func(t corev1.NodeAddressType) bool { return strings.EqualFold(string(t), string(kind)) })
}

func (a Addresses) validate() error {
	for _, kind := range a.Types {
		if !hasType(addressTypes(), kind) {
			return fmt.Errorf("address type %q is unknown; use one of %s", kind, addressTypes())
		}
	}
	for _, cidr := range a.CIDRs {
		if !cidr.IsValid() || cidr.Addr().Is4In6() {
			return fmt.Errorf("CIDR %s can hold no address; write it like 10.0.0.0/8 or fd00::/8", cidr)
		}
	}
	for _, text := range a.Extra {
		if _, err := names.ParseAddress(text); err != nil {
			return fmt.Errorf("the extra name %q: %w", text, err)
		}
	}
	return nil
}

// pick returns the addresses to ask for, and says which ones are unusable.
func (a Addresses) pick(status []corev1.NodeAddress) (picked []names.Address, unusable []string) {
	for _, entry := range status {
		if strings.TrimSpace(entry.Address) == "" || len(a.Types) > 0 && !hasType(a.Types, entry.Type) {
			continue
		}
		address, err := parseEntry(entry)
		inCIDR := func(cidr netip.Prefix) bool { return cidr.Contains(address.IP) }
		if err != nil {
			unusable = append(unusable, fmt.Sprintf("%q: %v", entry.Address, err))
		} else if address.DNS != "" || len(a.CIDRs) == 0 || slices.ContainsFunc(a.CIDRs, inCIDR) {
			picked = append(picked, address)
		}
	}
	return picked, unusable
}

func parseEntry(entry corev1.NodeAddress) (names.Address, error) {
	address, err := names.ParseAddress(entry.Address)
	switch {
	case !hasType(addressTypes(), entry.Type):
		return address, fmt.Errorf("the type %q is unknown", entry.Type)
	case address.DNS != "" && hasType([]corev1.NodeAddressType{corev1.NodeInternalIP, corev1.NodeExternalIP}, entry.Type):
		return address, errors.New("listed as an IP address, but not one")
	}
	return address, err
}

func (c Config) servingTemplate(picked []names.Address) csr.Template {
	for _, text := range c.Addresses.Extra {
		address, _ := names.ParseAddress(text)
		picked = append(picked, address)
	}
	template := csr.Template{Subject: c.subject()}
	for _, address := range picked {
		if address.IP.IsValid() {
			template.IPAddresses = append(template.IPAddresses, address.IP.AsSlice())
		} else {
			template.DNSNames = append(template.DNSNames, address.DNS)
		}
	}
	return template
}
