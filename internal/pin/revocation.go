package pin

import (
	"encoding/json"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"

	"github.com/certrotor/certrotor/internal/kube/listwatch"
)

// RevocationsName names the Secret that has a field for each revoked name. It holds nothing secret.
const RevocationsName = "revoked"

// RevocationStream selects that one among the Secrets in Namespace.
func RevocationStream(api listwatch.API[*corev1.SecretList]) listwatch.Stream[*corev1.Secret, *corev1.SecretList] {
	return listwatch.Stream[*corev1.Secret, *corev1.SecretList]{API: api, FieldSelector: listwatch.ByName(RevocationsName)}
}

// A Revocation cuts a name off, unless it says in full that the name is free again.
type Revocation struct {
	Version string `json:"version"`
	// Fingerprints and CertificateExpires come from the host's Pin, and outlast it.
	Fingerprints       []string  `json:"fingerprints,omitempty"`
	CertificateExpires time.Time `json:"certificateExpires,omitzero"`
	// Earlier is set once the name has been freed, and Free until it is revoked again.
	Earlier *EarlierHosts `json:"earlier,omitempty"`
	Free    bool          `json:"free,omitempty"`
	// Retired has the keys of a host that was removed, in case it is revoked afterwards.
	Retired []string `json:"retired,omitempty"`
	// Until is when the record may go. It is zero, for never, if a host of the name was revoked.
	Until time.Time `json:"until,omitzero"`
}

// EarlierHosts have had a name. Their keys and their certificates stay refused.
type EarlierHosts struct {
	Fingerprints []string `json:"fingerprints,omitempty"`
}

// Encode returns the value for the name's field in the Secret.
func (r Revocation) Encode() []byte {
	r.Version = version
	value, _ := json.Marshal(r)
	return value
}

// Keys returns the fingerprints that are revoked with the name, sorted.
func (r Revocation) Keys() []string {
	all := slices.Clone(r.Fingerprints)
	if r.Earlier != nil {
		all = append(all, r.Earlier.Fingerprints...)
	}
	slices.Sort(all)
	return slices.Compact(all)
}

// Revocations are those in the Secret, by name.
type Revocations map[string]Revocation

// ReadRevocations takes any value that it cannot read as cutting its name off.
func ReadRevocations(secret *corev1.Secret) Revocations {
	all := make(Revocations, len(secret.Data))
	for name, value := range secret.Data {
		var r Revocation
		err := json.Unmarshal(value, &r)
		r.Free = r.Free && err == nil && r.Version == version && r.Earlier != nil
		all[name] = r
	}
	return all
}

// Blocks reports whether a name gets no certificate and may not write.
func (all Revocations) Blocks(name string) bool {
	r, found := all[name]
	return found && !r.Free
}

// Reuses reports whether a name may write only with the certificates in the Role [SuccessorsName].
func (all Revocations) Reuses(name string) bool { return all[name].Free }

// Keys returns the name with which each fingerprint was revoked.
func (all Revocations) Keys() map[string]string {
	names := map[string]string{}
	for name, r := range all {
		for _, fingerprint := range r.Keys() {
			names[fingerprint] = name
		}
	}
	return names
}

// SuccessorsName names the Role that lists the certificates that may write under a reused name.
// The admission policy asks the authorizer for it, so the approver needs no right to a policy.
//
// A list of refused certificates would not hold: a certificate's ID covers bytes that its
// signature does not, so whoever has it can change the ID.
const SuccessorsName = "successors"

const (
	successorGroup = "certrotor.io"
	// keptCertificates is how many certificates of one host stay listed.
	keptCertificates = 4
)

// SuccessorOf returns the name that a rule of that Role is about, or "" for a rule that grants anything else.
func SuccessorOf(rule rbacv1.PolicyRule) string {
	if len(rule.Resources) != 1 || len(rule.ResourceNames) == 0 || !slices.Equal(rule.APIGroups, []string{successorGroup}) {
		return ""
	}
	return rule.Resources[0]
}

// ListSuccessor adds a host's certificates to that Role, and reports whether it has changed.
func ListSuccessor(role *rbacv1.Role, host string, issued []Issuance) bool {
	i := slices.IndexFunc(role.Rules, func(rule rbacv1.PolicyRule) bool { return SuccessorOf(rule) == host })
	var before []string
	if i >= 0 {
		before = role.Rules[i].ResourceNames
	}
	ids := slices.Clone(before)
	moveToEnd := func(id string) {
		ids = append(slices.DeleteFunc(ids, func(other string) bool { return other == id }), id)
	}
	for _, one := range slices.SortedFunc(slices.Values(issued), func(a, b Issuance) int { return a.compare(b.Certificate) }) {
		// A host that cannot store its new certificates still uses the one that asked for them.
		if slices.Contains(ids, one.Parent) {
			moveToEnd(one.Parent)
		}
		moveToEnd(one.ID)
	}
	// A rule without resourceNames would allow every certificate.
	if ids = ids[max(0, len(ids)-keptCertificates):]; slices.Equal(ids, before) {
		return false
	}
	rule := rbacv1.PolicyRule{APIGroups: []string{successorGroup}, Resources: []string{host}, ResourceNames: ids, Verbs: []string{"use"}}
	if i < 0 {
		role.Rules = append(role.Rules, rule)
	} else {
		role.Rules[i] = rule
	}
	return true
}
