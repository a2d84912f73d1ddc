package node

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/names"
	"github.com/certrotor/certrotor/manager"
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

// An addressFollower turns states of the Node into templates. A heartbeat goes no further.
type addressFollower struct {
	config  Config
	serving *manager.Manager
	// last is the latest template's names, or the reason for having none.
	last     string
	unusable []string
	// renewing is the latest certificate that needed replacing while the Node had no address.
	renewing *x509.Certificate
}

func (n *Node) followAddresses(ctx context.Context) {
	f := addressFollower{config: n.config, serving: n.serving}
	for range latest.Changes(ctx, n.object.Changed, n.serving.StatusChanged) {
		f.apply(f.template(n.object.Load()))
	}
}

func (f *addressFollower) apply(template csr.Template, none error) {
	next := fmt.Sprint(template.Names(), none)
	if next == f.last {
		return
	}
	f.last = next
	if none == nil {
		none = f.serving.SetTemplate(template)
	}
	if none != nil {
		f.serving.ClearTemplate(none)
	}
}

// template returns the names to ask for, or why there are none.
func (f *addressFollower) template(reading *nodeReading) (csr.Template, error) {
	if reading.unknown != nil {
		return csr.Template{}, reading.unknown
	}
	var status []corev1.NodeAddress
	why := fmt.Errorf("the Node %s does not exist", f.config.Name)
	if reading.object != nil {
		status, why = reading.object.Status.Addresses, fmt.Errorf("the Node %s has no address to ask for", f.config.Name)
	}
	picked, unusable := f.config.Addresses.pick(status)
	for _, problem := range unusable {
		if !slices.Contains(f.unusable, problem) {
			f.config.Logger.Warn("leaving an address out", "address", problem)
		}
	}
	f.unusable = unusable

	template := f.config.servingTemplate(picked)
	wanted := names.Set(template.Names()).Alternative()
	if len(picked) > 0 || len(wanted) > 0 && !f.wouldLose(wanted) {
		return template, nil
	}
	// With no address, the names that the certificate has are the best that is known.
	serving := f.serving.Status()
	needed := slices.Contains([]manager.Reason{manager.Due, manager.Forced, manager.Expired, manager.Rejected}, serving.Reason)
	if needed && nodeOf(serving.Certificate) == f.config.Name {
		f.renewing = serving.Certificate
	}
	if f.renewing == nil || !f.renewing.Equal(serving.Certificate) {
		return csr.Template{}, why
	}
	template.DNSNames, template.IPAddresses = append(template.DNSNames, f.renewing.DNSNames...), append(template.IPAddresses, f.renewing.IPAddresses...)
	return template, nil
}

// wouldLose reports whether the certificate has a name beyond these. An empty
// list is a Node that is starting, so extra names alone do not replace it.
func (f *addressFollower) wouldLose(wanted names.Set) bool {
	cert := f.serving.Status().Certificate
	return cert != nil && len(names.Of(cert).Alternative().Without(wanted)) > 0
}
