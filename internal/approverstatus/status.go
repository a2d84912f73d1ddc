// Package approverstatus has the status of package approver, so that package
// metrics can read it without linking SSH.
package approverstatus

import "time"

// Status is a snapshot of an Approver. Its maps have a key for every reason,
// such as NameNotAllowed or NodeNotFound, and belong to the caller.
type Status struct {
	// Err says why nothing is being judged. It is nil when the approver is ready.
	Err error
	// Nodes and Pins are the numbers of Nodes and of pinned hosts in the cluster.
	Nodes, Pins int
	// Clones is the number of pinned hosts whose key a second machine has used.
	Clones int
	// Pending is the number of requests that nobody has decided, and
	// OldestPending is when the oldest was created, or zero.
	Pending       int
	OldestPending time.Time
	// Waiting counts the pending requests whose last verdict is to wait.
	Waiting map[string]int

	// Approvals, of serving requests, ClientApprovals and Denials count the
	// verdicts that this approver wrote, or withheld under DryRun or NeverDeny.
	Approvals       uint64
	ClientApprovals map[string]uint64
	Denials         map[string]uint64
	// FirstUses counts, in the same way, the hosts that it pinned.
	FirstUses uint64
	// Waits counts each time that a request began to wait, or to wait for something else.
	Waits map[string]uint64
	// WriteFailures counts failed writes of a verdict or to a pin. Losing to another replica is not one.
	WriteFailures uint64
}
