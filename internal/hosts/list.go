package hosts

import (
	"cmp"
	"errors"
	"maps"
	"slices"
	"sort"
	"time"

	"golang.org/x/crypto/ssh"

	"github.com/certrotor/certrotor/internal/hosts/pin"
)

// The states of a [Host].
const (
	Waiting    = "waiting"
	Pinned     = "pinned"
	Revoked    = "revoked"
	Unreadable = "unreadable"
)

// A Host is a line of "hosts list". Each key that waits for a name has a line of its own.
type Host struct {
	Name               string    `json:"name"`
	State              string    `json:"state"`
	Fingerprints       []string  `json:"fingerprints,omitempty"`
	CertificateExpires time.Time `json:"certificateExpires,omitzero"`
	// Admit is the command that admits a waiting key.
	Admit string `json:"admit,omitempty"`
	// Problem says why a pin is unreadable.
	Problem string `json:"problem,omitempty"`
}

// Hosts returns all hosts, by name.
func (r *Registry) Hosts() []Host {
	known := map[string]Host{}
	for name, p := range r.pinned {
		host := Host{Name: name, State: Pinned, Fingerprints: p.Fingerprints, CertificateExpires: r.expiry(name)}
		if p.Err != nil {
			host.State, host.Problem = Unreadable, p.Err.Error()
		}
		known[name] = host
	}
	for name, revocation := range r.revoked {
		known[name] = Host{Name: name, State: Revoked, Fingerprints: revocation.Fingerprints, CertificateExpires: r.expiry(name)}
	}
	all := slices.AppendSeq([]Host{}, maps.Values(known))
	for o := range r.offered {
		if host, isKnown := known[o.host]; !slices.Contains(host.Fingerprints, o.fingerprint) {
			all = append(all, Host{Name: o.host, State: Waiting, Fingerprints: []string{o.fingerprint}, Admit: pin.AddCommand(o.host, o.fingerprint, isKnown)})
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
