package approver

import (
	"cmp"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/certrotor/certrotor/internal/hosts/pin"
	"github.com/certrotor/certrotor/internal/names"
)

// An inventory is all that a verdict needs of the cluster: who lists which address, and who has which key.
type inventory struct {
	addresses map[string][]names.Address
	// listers nearly always has one node for an address, where a set would take ten times the memory.
	listers map[names.Address][]string
	// serviceIPs only grows: running pods go on using a former Service IP.
	serviceIPs []netip.Addr

	id      string
	pins    map[string]storedPin
	revoked map[string]pin.Revocation
	// keyHolders has a host for each pinned fingerprint, and for each that is being pinned.
	keyHolders map[string]string
}

type storedPin struct {
	pin.Pin
	resourceVersion string
}

func newInventory() *inventory {
	return &inventory{
		addresses: map[string][]names.Address{}, listers: map[names.Address][]string{},
		pins: map[string]storedPin{}, keyHolders: map[string]string{},
	}
}

func (v *inventory) putPin(host string, stored storedPin) {
	v.removePin(host)
	v.pins[host] = stored
	for _, fingerprint := range stored.Fingerprints {
		v.keyHolders[fingerprint] = host
	}
}

func (v *inventory) removePin(host string) {
	for _, fingerprint := range v.pins[host].Fingerprints {
		if v.keyHolders[fingerprint] == host {
			delete(v.keyHolders, fingerprint)
		}
	}
	delete(v.pins, host)
}

func (v *inventory) has(node string) bool {
	_, found := v.addresses[node]
	return found
}

// put records a Node, and returns the nodes whose requests may now fare differently.
func (v *inventory) put(node string, addresses []names.Address) (affected []string) {
	if v.has(node) && slices.Equal(v.addresses[node], addresses) {
		return nil
	}
	affected = v.remove(node)
	v.addresses[node] = addresses
	for _, address := range addresses {
		v.listers[address] = append(v.listers[address], node)
	}
	return affected
}

// remove forgets a Node, and returns it with the nodes that now list one of its addresses alone.
func (v *inventory) remove(node string) (affected []string) {
	for _, address := range v.addresses[node] {
		rest := slices.DeleteFunc(v.listers[address], func(lister string) bool { return lister == node })
		v.listers[address] = rest
		switch len(rest) {
		case 0:
			delete(v.listers, address)
		case 1:
			affected = append(affected, rest[0])
		}
	}
	delete(v.addresses, node)
	return append(affected, node)
}

// statusAddresses sorts a Node's addresses, and skips repeats and those that no certificate can hold.
func statusAddresses(node *corev1.Node) []names.Address {
	addresses := make([]names.Address, 0, len(node.Status.Addresses))
	for _, entry := range node.Status.Addresses {
		if address, err := names.ParseAddress(entry.Address); err == nil {
			addresses = append(addresses, address)
		}
	}
	slices.SortFunc(addresses, func(a, b names.Address) int { return cmp.Or(a.IP.Compare(b.IP), cmp.Compare(a.DNS, b.DNS)) })
	return slices.Compact(addresses)
}
