// Package health has the conditions by which an agent describes itself. Its probes,
// its exit codes, its reports and its metrics all derive from them.
package health

import (
	"errors"
	"slices"
	"strings"
)

// A State says whether a condition holds. Only True is success.
type State string

// The states. Unknown is for what has not been checked yet, or cannot be.
const (
	True    State = "true"
	False   State = "false"
	Unknown State = "unknown"
)

// An Impact is what a condition holds up unless it is True. Each includes those before it.
type Impact int

const (
	// Attention asks for a person, and holds up nothing.
	Attention Impact = iota
	// Freshness makes a single run wait until its time limit, and then warn.
	Freshness
	// Completion makes a single run wait, and fail at its time limit.
	Completion
	// Readiness also keeps the agent from being ready.
	Readiness
)

// The types of the conditions of an agent's entries.
const (
	// Opened: the entry has its folder, its locks and its ports.
	Opened = "Opened"
	// Valid: there is a certificate, or a CA bundle, that has not expired.
	Valid = "Valid"
	// Current: the certificate has the wanted names, and is not due.
	Current = "Current"
	// KeyUsable: the certificate's key can sign.
	KeyUsable = "KeyUsable"
	// Stored: the store holds the certificate that is in use.
	Stored = "Stored"
	// Writable: the folder can take the next certificate.
	Writable = "Writable"
	// SoleWriter: no kubelet is set to rotate the same files.
	SoleWriter = "SoleWriter"
	// IssuerValid: no CA above the certificate is near its end.
	IssuerValid = "IssuerValid"
	// Trusted: the CA bundle that had the certificate's issuer still has it.
	Trusted = "Trusted"
	// Delivered: the output folder, or each target of a CA bundle, is up to date.
	Delivered = "Delivered"
	// HooksRun: every hook has succeeded for the certificate.
	HooksRun = "HooksRun"
	// SourcesRead: the files or objects that the entry follows can be used as they are now.
	SourcesRead = "SourcesRead"
	// NodeFollowed: the Node object is being watched.
	NodeFollowed = "NodeFollowed"
	// KubeconfigWritten: the node's kubeconfig is up to date.
	KubeconfigWritten = "KubeconfigWritten"
	// FleetSynced: the cluster's CAs are adopted, a renewal that was asked for is done, and the report is written.
	FleetSynced = "FleetSynced"
	// KubeletCurrent: the kubelet of an adopted host uses the present certificates and CAs.
	KubeletCurrent = "KubeletCurrent"
	// ControlPlaneCurrent: kubeadm's certificates on an adopted host are valid, and their renewal works.
	ControlPlaneCurrent = "ControlPlaneCurrent"
)

// A Condition is one thing that must hold for an entry to be healthy.
type Condition struct {
	Type  string `json:"type"`
	State State  `json:"state"`
	// Certificate is the one of an entry's certificates that this is about, or empty for all of the entry.
	Certificate string `json:"certificate,omitempty"`
	// Reason is one word of a fixed set, for a metric's label. Message and Remedy are for people.
	Reason  string `json:"reason,omitempty"`
	Message string `json:"message,omitempty"`
	Remedy  string `json:"remedy,omitempty"`
	// Output is that of a program, and may hold a secret. It stays on the host.
	Output string `json:"output,omitempty"`
	Blocks Impact `json:"blocks,omitempty"`
	// Final means that nothing tries again, so it is no use to wait.
	Final bool `json:"final,omitempty"`
	// Passing means that the cause is routine or in the cluster, such as an API outage or a wait
	// for approval. It is left out of what the agent writes to the cluster.
	Passing bool `json:"passing,omitempty"`
}

// Check returns a condition that is True if err is nil, and else False with err as its message.
func Check(kind string, blocks Impact, reason string, err error) Condition {
	if err == nil {
		return Condition{Type: kind, State: True, Blocks: blocks}
	}
	return Condition{Type: kind, State: False, Reason: reason, Message: err.Error(), Blocks: blocks}
}

// Await is like [Check] for work that is still going on, so err makes it Unknown and Passing.
func Await(kind string, blocks Impact, reason string, err error) Condition {
	c := Check(kind, blocks, reason, err)
	if err != nil {
		c.State, c.Passing = Unknown, true
	}
	return c
}

// String returns the message, the output and the remedy.
func (c Condition) String() string {
	return strings.TrimSuffix(strings.TrimSuffix(c.Message+": "+c.Output, ": ")+"; "+c.Remedy, "; ")
}

// Conditions are those of one entry or certificate.
type Conditions []Condition

// Unmet returns those that are not True, and have at least this impact.
func (all Conditions) Unmet(least Impact) Conditions {
	return slices.DeleteFunc(slices.Clone(all), func(c Condition) bool { return c.State == True || c.Blocks < least })
}

// Err returns nil if all that have at least this impact are True, and else says why not.
func (all Conditions) Err(least Impact) error {
	var errs []error
	for _, c := range all.Unmet(least) {
		errs = append(errs, errors.New(c.String()))
	}
	return errors.Join(errs...)
}
