package approver

import (
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/certrotor/certrotor/internal/names"
)

// An inventory is all that a verdict needs of the cluster: who lists which address.
type inventory struct {
	addresses map[string][]names.Address
	listers   index[names.Address, string]
	// serviceIPs only grows: running pods go on using a former Service IP.
	serviceIPs []netip.Addr
}

func newInventory() *inventory {
	return &inventory{addresses: map[string][]names.Address{}, listers: index[names.Address, string]{}}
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
		v.listers.add(address, node)
	}
	return affected
}

// remove forgets a Node, and returns it with the nodes that now list one of its addresses alone.
func (v *inventory) remove(node string) (affected []string) {
	for _, address := range v.addresses[node] {
		v.listers.remove(address, node)
		if rest := v.listers[address]; len(rest) == 1 {
			for heir := range rest {
				affected = append(affected, heir)
			}
		}
	}
	delete(v.addresses, node)
	return append(affected, node)
}

// statusAddresses skips the entries that no certificate can hold.
func statusAddresses(node *corev1.Node) []names.Address {
	addresses := make([]names.Address, 0, len(node.Status.Addresses))
	for _, entry := range node.Status.Addresses {
		if address, err := names.ParseAddress(entry.Address); err == nil {
			addresses = append(addresses, address)
		}
	}
	return addresses
}

// An index maps a key to a set, which is never empty.
type index[K, V comparable] map[K]map[V]struct{}

func (x index[K, V]) has(key K, value V) bool {
	_, found := x[key][value]
	return found
}

func (x index[K, V]) add(key K, value V) {
	if x[key] == nil {
		x[key] = map[V]struct{}{}
	}
	x[key][value] = struct{}{}
}

func (x index[K, V]) remove(key K, value V) {
	if delete(x[key], value); len(x[key]) == 0 {
		delete(x, key)
	}
}
