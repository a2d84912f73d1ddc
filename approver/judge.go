package approver

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/certrotor/certrotor/internal/names"
)

// An answer is what DNS says about one name.
type answer struct {
	name string
	ips  []netip.Addr
	err  error
}

// judge gives the verdict on a claim, for one state of the cluster and of DNS.
func (p *policy) judge(c claim, cluster *inventory, answers []answer) *verdict {
	switch {
	case c.fault != nil:
		return c.fault
	case c.host != nil:
		return p.judgeClient(c.node, c.host, cluster)
	case cluster.revoked.Blocks(c.node):
		return revokedVerdict(c.node)
	}
	return cmp.Or(
		checkOwnership(cluster, c.node, c.addresses...),
		p.checkAnswers(cluster, c.node, answers),
		approval(nodeOwnsNames, "every name is allowed, and listed by Node "+quote(c.node)+" alone"),
	)
}

func checkOwnership(cluster *inventory, node string, addresses ...names.Address) *verdict {
	for _, address := range addresses {
		if slices.Contains(cluster.serviceIPs, address.IP) {
			return denial(reservedName, address.String()+" is the API server's Service IP, which no node may hold")
		}
	}
	if !cluster.has(node) {
		return waiting(nodeNotFound, node, "there is no Node "+quote(node)+"; register it, or correct the node's name")
	}
	for _, address := range addresses {
		if fault := checkNotAPIServer(cluster, node, address); fault != nil {
			return fault
		}
		if !slices.Contains(cluster.nodesByAddress[address], node) {
			return waiting(nameNotInStatus, address.String(),
				fmt.Sprintf("Node %s does not list %s; if that lasts, check what writes its status.addresses", quote(node), address))
		}
		for _, other := range cluster.nodesByAddress[address] {
			if other != node {
				return waiting(nameInUse, address.String(),
					fmt.Sprintf("Node %s lists %s too; delete that Node if it is gone, or correct its status", quote(other), address))
			}
		}
	}
	return nil
}

// checkAnswers holds each IP of a name to the rules for an IP in a request. It
// never denies, because a record can lag as a status can.
func (p *policy) checkAnswers(cluster *inventory, node string, answers []answer) *verdict {
	for _, a := range answers {
		switch {
		case a.err != nil:
			return waiting(lookupFailed, a.name, "cannot resolve "+a.name+": "+quote(a.err.Error())+"; check its record and the approver's resolver")
		case len(a.ips) == 0:
			return waiting(lookupFailed, a.name, a.name+" has no address in DNS; add a record for it")
		}
		for _, ip := range a.ips {
			address := names.Address{IP: ip.Unmap().WithZone("")}
			if fault := cmp.Or(p.checkAllowed(node, address), checkOwnership(cluster, node, address)); fault != nil {
				return waiting(lookupMismatch, a.name, fmt.Sprintf("%s resolves to %s, but %s", a.name, address, fault.message))
			}
		}
	}
	return nil
}
