// Package inspect says how a stored certificate is doing, and why its request is
// stuck. Its types are the JSON of the status command, whose fields are a promise.
package inspect

import (
	"time"

	"github.com/certrotor/certrotor/health"
	"github.com/certrotor/certrotor/manager"
)

// Health sums a certificate up.
type Health string

// Attention is a valid certificate that is overdue, is being replaced, or has a fault beside it.
const (
	Valid     Health = "valid"
	Attention Health = "attention"
	Invalid   Health = "invalid"
)

// A Finding is all that is known of one certificate, or of one CA bundle of an agent.
type Finding struct {
	Name string `json:"name"`
	File string `json:"file"`
	// Secret is NAMESPACE/NAME if that holds the certificate, in place of File.
	Secret string `json:"secret,omitempty"`
	Health Health `json:"health"`
	// Problems say why Health is not Valid.
	Problems    []string     `json:"problems,omitempty"`
	Certificate *Certificate `json:"certificate,omitempty"`
	Pending     *Pending     `json:"pending,omitempty"`
	Agent       *Agent       `json:"agent,omitempty"`
	Diagnoses   []Diagnosis  `json:"diagnoses,omitempty"`
	// Conditions are those of the agent's last report that are not true.
	Conditions health.Conditions `json:"conditions,omitempty"`

	commonName string
	// foreign means that another program stored the certificate.
	foreign bool
	// kubeletUser, if set, makes this certificate's requests.
	kubeletUser string
	unconfirmed bool
}

// Certificate is the leaf, with the validity of its chain, and when it is to be replaced.
type Certificate struct {
	Subject     string    `json:"subject"`
	Names       []string  `json:"names"`
	Issuer      string    `json:"issuer"`
	Key         string    `json:"key"`
	Serial      string    `json:"serial"`
	SHA256      string    `json:"sha256"`
	NotBefore   time.Time `json:"notBefore"`
	NotAfter    time.Time `json:"notAfter"`
	WindowStart time.Time `json:"windowStart"`
	WindowEnd   time.Time `json:"windowEnd"`
	RotateAt    time.Time `json:"rotateAt"`
	// LeafNotAfter is set if an intermediate expires before the leaf does.
	LeafNotAfter time.Time `json:"leafNotAfter,omitzero"`
}

// Pending is the request that has given no certificate yet.
type Pending struct {
	Request string    `json:"request"`
	Since   time.Time `json:"since"`
}

// Agent is the last word of the process that keeps the certificate.
type Agent struct {
	Running bool           `json:"running"`
	State   manager.State  `json:"state"`
	Reason  manager.Reason `json:"reason,omitempty"`
	Summary string         `json:"summary"`
	Updated time.Time      `json:"updated"`
	// Forbidden means that RBAC refused its latest API request.
	Forbidden bool `json:"forbidden,omitempty"`
}

func (f *Finding) agentRuns() bool { return f.Agent != nil && f.Agent.Running }

// NeedsDiagnosis reports whether the cluster may know more.
func (f *Finding) NeedsDiagnosis() bool {
	return f.Pending != nil || f.Health != Valid && (f.Agent != nil && f.Agent.State != "" || f.kubeletUser != "")
}
