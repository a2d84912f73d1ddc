// Package store keeps a certificate, its key, and the key of a pending request.
//
// [Files] uses the kubelet's layout, so the kubelet and certrotor each carry on
// from the other's folder. [Memory] keeps nothing past the process.
package store

import (
	"crypto"
	"crypto/tls"
	"errors"
	"sync"
	"time"
)

var (
	// ErrLocked is what [Open] wraps when another process keeps the certificate.
	ErrLocked = errors.New("another process already keeps the certificate")
	// ErrConflict is what a store that replicas share wraps when it has changed
	// since its last Load. A manager then loads it, and decides again.
	ErrConflict = errors.New("it has changed since it was read")
)

// State is what a store holds.
type State struct {
	// Current and Pending are nil if there is none.
	Current *Entry
	Pending *Pending
	// Damage describes files that could not be used and were passed over.
	Damage error
}

// An Entry is a certificate with its key, and how it came about.
type Entry struct {
	// Pair has its Leaf set.
	Pair *tls.Certificate
	// Received is when the certificate arrived. It is zero, like the fields
	// below, for a certificate that another program stored.
	Received time.Time
	// Signer and Requested are who was asked and for which names. They tell a
	// name that the signer added from one that is no longer wanted.
	Signer    string
	Requested []string
}

// ErrForeign is from a store that holds someone else's certificate or key, and does not replace it.
var ErrForeign = errors.New("it holds a certificate or key that certrotor did not put there")

// Pending is a request that has no certificate yet.
type Pending struct {
	Key crypto.Signer
	// Name is the name of the CertificateSigningRequest.
	Name  string
	Since time.Time
	// LifetimeLimit, unless zero, is an approver's limit that the request keeps to.
	LifetimeLimit time.Duration
}

// Memory is a store in memory. The zero Memory is empty, and safe for concurrent use.
type Memory struct {
	mu    sync.Mutex
	state State
}

// Load returns what was last saved.
func (m *Memory) Load() (State, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.state, nil
}

// Save replaces the current certificate.
func (m *Memory) Save(entry Entry) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.state.Current = &entry
	return nil
}

// SavePending replaces the pending request. Nil removes it.
func (m *Memory) SavePending(pending *Pending) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.state.Pending = pending
	return nil
}
