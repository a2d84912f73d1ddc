package approver

import "fmt"

type action int

const (
	approve action = iota + 1
	deny
	wait
)

// A reason is one of a fixed set of words, for conditions, logs and metric labels.
type reason string

const (
	nodeOwnsNames reason = "NodeOwnsNames"

	wrongRequester   reason = "WrongRequester"
	malformedRequest reason = "MalformedRequest"
	weakKey          reason = "WeakKey"
	badSignature     reason = "BadSignature"
	wrongSubject     reason = "WrongSubject"
	wrongUsages      reason = "WrongUsages"
	wrongLifetime    reason = "WrongLifetime"
	wrongExtension   reason = "WrongExtension"
	invalidName      reason = "InvalidName"
	reservedName     reason = "ReservedName"
	nameNotAllowed   reason = "NameNotAllowed"

	nodeNotFound    reason = "NodeNotFound"
	nameNotInStatus reason = "NameNotInStatus"
	nameInUse       reason = "NameInUse"
	lookupFailed    reason = "DNSLookupFailed"
	lookupMismatch  reason = "DNSMismatch"
)

func denialReasons() []reason {
	return []reason{
		wrongRequester, malformedRequest, weakKey, badSignature, wrongSubject, wrongUsages,
		wrongLifetime, wrongExtension, invalidName, reservedName, nameNotAllowed,
	}
}

func waitReasons() []reason {
	return []reason{nodeNotFound, nameNotInStatus, nameInUse, lookupFailed, lookupMismatch}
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
