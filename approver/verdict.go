package approver

import (
	"fmt"

	"github.com/certrotor/certrotor/hostkey"
	"github.com/certrotor/certrotor/internal/kube/csrobject"
)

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
