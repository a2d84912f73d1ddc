package pin

import (
	"encoding/json"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/certrotor/certrotor/internal/kube/listwatch"
)

// RevocationsName names the Secret that has a key for each revoked host. One
// object costs the admission policy one look-up. It holds nothing secret, but an API
// server stops following a policy's ConfigMaps for good once their last binding was deleted.
const RevocationsName = "revoked"

// RevocationStream selects that one among the Secrets in Namespace.
func RevocationStream(api listwatch.API[*corev1.SecretList]) listwatch.Stream[*corev1.Secret, *corev1.SecretList] {
	return listwatch.Stream[*corev1.Secret, *corev1.SecretList]{API: api, FieldSelector: listwatch.ByName(RevocationsName)}
}

// A Revocation cuts a name off, whatever its fields say.
type Revocation struct {
	Version string `json:"version"`
	// Fingerprints and CertificateExpires come from the host's Pin, and outlast it.
	Fingerprints       []string  `json:"fingerprints,omitempty"`
	CertificateExpires time.Time `json:"certificateExpires,omitzero"`
}

// Encode returns the value for the host's key in the Secret.
func (r Revocation) Encode() ([]byte, error) {
	r.Version = version
	return json.Marshal(r)
}

// Revocations returns those in a Secret, by the host's name.
func Revocations(secret *corev1.Secret) map[string]Revocation {
	all := make(map[string]Revocation, len(secret.Data))
	for name, value := range secret.Data {
		var r Revocation
		_ = json.Unmarshal(value, &r)
		all[name] = r
	}
	return all
}
