package approver

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/certrotor/certrotor/hostkey"
	"github.com/certrotor/certrotor/internal/kube/csrobject"
	"github.com/certrotor/certrotor/internal/names"
)

// An answer is what DNS says about one name.
type answer struct {
	name string
	ips  []netip.Addr
	err  error
}

// judge gives the verdict on a CSR, for one state of the cluster and of DNS.
func (p *policy) judge(c parsedCSR, cluster *inventory, answers []answer) *verdict {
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

type action int

const (
	approve action = iota + 1
	deny
	wait
	// pinKey pins the request's host key, after which it is judged again.
	pinKey
)

// A reason is one of a fixed set of words, for conditions, logs and metric labels.
type reason string

const (
	nodeOwnsNames reason = "NodeOwnsNames"
	hostKeyPinned reason = "HostKeyPinned"
	plainKubelet  reason = "PlainKubelet"
	selfRenewal   reason = "SelfRenewal"
	firstUse      reason = "FirstUse"

	wrongRequester   reason = "WrongRequester"
	malformedRequest reason = "MalformedRequest"
	weakKey          reason = "WeakKey"
	badSignature     reason = "BadSignature"
	wrongSubject     reason = "WrongSubject"
	wrongUsages      reason = "WrongUsages"
	wrongLifetime    reason = csrobject.WrongLifetime
	wrongExtension   reason = "WrongExtension"
	invalidName      reason = "InvalidName"
	nameNotAllowed   reason = "NameNotAllowed"
	tooManyRequests  reason = "TooManyRequests"
	badProof         reason = "BadProof"
	staleProof       reason = hostkey.StaleProof
	wrongCluster     reason = hostkey.WrongCluster

	nodeNotFound    reason = "NodeNotFound"
	nameNotInStatus reason = "NameNotInStatus"
	nameInUse       reason = "NameInUse"
	lookupFailed    reason = "DNSLookupFailed"
	lookupMismatch  reason = "DNSMismatch"
	hostNotPinned   reason = "HostNotPinned"
	hostKeyMismatch reason = "HostKeyMismatch"
	hostKeyInUse    reason = "HostKeyInUse"
	nodeExists      reason = "NodeExists"
	pinUnreadable   reason = "PinUnreadable"

	// These deny or wait, as the case may be.
	reservedName reason = "ReservedName"
	proofMissing reason = "ProofMissing"
	hostRevoked  reason = "HostRevoked"
)

// reasonsFor lists what an action can come with, so that each has a count from the start.
func reasonsFor(a action, withHosts bool) []reason {
	serving := map[action][]reason{
		deny: {
			wrongRequester, malformedRequest, weakKey, badSignature, wrongSubject, wrongUsages,
			wrongLifetime, wrongExtension, invalidName, reservedName, nameNotAllowed, tooManyRequests,
		},
		wait: {nodeNotFound, reservedName, nameNotInStatus, nameInUse, lookupFailed, lookupMismatch},
	}
	hosts := map[action][]reason{
		approve: {hostKeyPinned, plainKubelet, selfRenewal},
		deny:    {badProof, staleProof, wrongCluster, proofMissing, hostRevoked},
		wait:    {hostNotPinned, hostKeyMismatch, hostKeyInUse, nodeExists, pinUnreadable, proofMissing, hostRevoked},
	}
	if withHosts {
		return append(serving[a], hosts[a]...)
	}
	return serving[a]
}

// A verdict's message is one short line of printable ASCII. A check that finds
// nothing wrong returns a nil *verdict.
type verdict struct {
	action action
	cause
	message string
}

// A cause tells a new verdict from a repeated one, whose message may differ in detail.
type cause struct {
	reason reason
	// name is what a waiting request waits for.
	name string
}

// text is the message of a condition.
func (v *verdict) text() string { return "certrotor: " + v.message }

func approval(why reason, message string) *verdict {
	return &verdict{approve, cause{reason: why}, message}
}

func denial(why reason, message string) *verdict { return &verdict{deny, cause{reason: why}, message} }

func waiting(why reason, name, message string) *verdict {
	return &verdict{wait, cause{why, name}, message}
}

// quote makes text from a requester fit for a message, which kubectl prints as it is.
func quote(text string) string {
	const limit = 253
	if len(text) > limit {
		return fmt.Sprintf("%+q...", text[:limit])
	}
	return fmt.Sprintf("%+q", text)
}
