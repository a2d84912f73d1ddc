package hosts

import (
	"cmp"
	"errors"
	"slices"
	"sort"
	"time"

	"golang.org/x/crypto/ssh"

	"github.com/certrotor/certrotor/internal/pin"
)

// The states of a [Host].
const (
	Waiting    = "waiting"
	Pinned     = "pinned"
	Revoked    = "revoked"
	Unreadable = "unreadable"
	// Removed is a name without a pin whose earlier certificates are refused.
	Removed = "removed"
)

// A Host is a line of "hosts list". Each key that waits for a name has a line of its own.
type Host struct {
	Name               string    `json:"name"`
	State              string    `json:"state"`
	Fingerprints       []string  `json:"fingerprints,omitempty"`
	CertificateExpires time.Time `json:"certificateExpires,omitzero"`
	// RevokedFingerprints are the keys of the name's earlier hosts.
	RevokedFingerprints []string `json:"revokedFingerprints,omitempty"`
	// CloneSeen is when a second machine last renewed with the host's key.
	CloneSeen time.Time `json:"cloneSeen,omitzero"`
	// Admit is the command that admits a waiting key.
	Admit string `json:"admit,omitempty"`
	// Problem says why a pin is unreadable.
	Problem string `json:"problem,omitempty"`
}

// Hosts returns the hosts, by name. Those that were removed are left out unless withRemoved is set.
func (r *Registry) Hosts(withRemoved bool) []Host {
	known := map[string]Host{}
	for name, p := range r.pinned {
		host := Host{State: Pinned, Fingerprints: p.Fingerprints, CloneSeen: p.CloneSeen}
		if p.Err != nil {
			host.State, host.Problem = Unreadable, p.Err.Error()
		}
		known[name] = host
	}
	for name, revocation := range r.revoked {
		host := known[name]
		if !revocation.Free {
			host = Host{State: Revoked, Fingerprints: revocation.Fingerprints}
		}
		host.State, host.RevokedFingerprints = cmp.Or(host.State, Removed), or(revocation.Earlier).Fingerprints
		known[name] = host
	}
	all := []Host{}
	for name, host := range known {
		if host.Name, host.CertificateExpires = name, r.Expiry(name); withRemoved || host.State != Removed {
			all = append(all, host)
		}
	}
	for o := range r.offered {
		if _, isRevoked := r.revokedKeys[o.fingerprint]; !isRevoked && !slices.Contains(known[o.host].Fingerprints, o.fingerprint) {
			all = append(all, Host{Name: o.host, State: Waiting, Fingerprints: []string{o.fingerprint}, Admit: pin.AddCommand(o.host, o.fingerprint, r.has(o.host))})
		}
	}
	sort.Slice(all, func(i, j int) bool {
		return cmp.Or(cmp.Compare(all[i].Name, all[j].Name), cmp.Compare(all[i].Admit, all[j].Admit)) < 0
	})
	return all
}

// Offered returns the key with this fingerprint that a pending request proves for host.
func (r *Registry) Offered(host, fingerprint string) (ssh.PublicKey, error) {
	key, found := r.offered[offer{host, fingerprint}]
	if !found {
		return nil, errors.New("no request for " + host + " waits with that key; see certrotor hosts list, or give the public key's file")
	}
	return key, nil
}
