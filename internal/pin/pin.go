// Package pin is the form in which the cluster keeps host keys and revocations.
// docs/formats.md describes it, and every later release must read it.
package pin

import (
	"cmp"
	"crypto/sha256"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/crypto/ssh"
	certv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/names"
)

const (
	// Namespace holds the pins, the revocations and the hosts' shared credential.
	Namespace = "certrotor-hosts"

	// Label marks a pin. Its value is the format's version.
	Label = "certrotor.io/pin"

	version   = "v1"
	keysField = "keys"
)

// Stream selects the pins, of any version, among the ConfigMaps in Namespace.
func Stream(api listwatch.API[*corev1.ConfigMapList]) listwatch.Stream[*corev1.ConfigMap, *corev1.ConfigMapList] {
	return listwatch.Stream[*corev1.ConfigMap, *corev1.ConfigMapList]{API: api, LabelSelector: Label}
}

// A Pin lists the keys that may prove to be one host.
type Pin struct {
	// Fingerprints are sorted, and in the form that ssh-keygen -l prints.
	Fingerprints []string
	Record
	// Err says why the pin cannot be read. It then holds the name, and admits no key.
	Err error
}

// New returns the ConfigMap that pins keys for a Node's name.
func New(name string, keys ...ssh.PublicKey) *corev1.ConfigMap {
	lines := make([]string, len(keys))
	for i, key := range keys {
		lines[i] = string(ssh.MarshalAuthorizedKey(key))
	}
	slices.Sort(lines)
	return &corev1.ConfigMap{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "ConfigMap"},
		ObjectMeta: metav1.ObjectMeta{Name: name, Namespace: Namespace, Labels: map[string]string{Label: version}},
		Data:       map[string]string{keysField: strings.Join(slices.Compact(lines), "")},
	}
}

// Read returns the pin in a ConfigMap, which a person may have written.
func Read(object *corev1.ConfigMap) Pin {
	p := Pin{Record: readRecord(object.Annotations)}
	p.Fingerprints, p.Err = fingerprints(object)
	return p
}

func fingerprints(object *corev1.ConfigMap) (list []string, err error) {
	if found := object.Labels[Label]; found != version {
		return nil, fmt.Errorf("its label %s is %+q, and this release reads %s", Label, found, version)
	}
	for i, line := range strings.Split(object.Data[keysField], "\n") {
		line = strings.TrimSpace(line)
		if line == "" || line[0] == '#' {
			continue
		}
		key, _, options, _, err := ssh.ParseAuthorizedKey([]byte(line))
		if err != nil || len(options) > 0 {
			return nil, fmt.Errorf("line %d of its keys is not a public key in OpenSSH's one-line form", i+1)
		}
		list = append(list, ssh.FingerprintSHA256(key))
	}
	if len(list) == 0 {
		return nil, errors.New("it has no keys")
	}
	slices.Sort(list)
	return slices.Compact(list), nil
}

// AddCommand is what an operator types to admit a waiting host. A Node's name and a fingerprint are safe in a shell.
func AddCommand(name, fingerprint string, replace bool) string {
	command := "certrotor hosts add " + name + " " + fingerprint
	if replace {
		command += " --replace"
	}
	return command
}

// The annotations of a pin that hold its [Record].
const (
	ExpiresAnnotation = "certrotor.io/certificate-expires"
	LatestAnnotation  = "certrotor.io/latest-certificate"
	CloneAnnotation   = "certrotor.io/clone-seen"
)

// CredentialID is the key of the user's extra field in which an API server of 1.32 or later names a client certificate.
const CredentialID = "authentication.kubernetes.io/credential-id"

// A Record is what approvers have seen of a host's client certificates. Any field may be zero.
type Record struct {
	// CertificateExpires is the latest expiry.
	CertificateExpires time.Time
	Latest             Certificate
	// CloneSeen is when a superseded certificate last renewed.
	CloneSeen time.Time
}

// A Certificate is a host's client certificate, with its place among the others.
type Certificate struct {
	// ID is the value of [CredentialID].
	ID string
	// Requested is its CSR's creation, to the second. That CSR's resourceVersion breaks a tie.
	Requested       time.Time
	resourceVersion uint64
}

func (c Certificate) compare(other Certificate) int {
	return cmp.Or(c.Requested.Compare(other.Requested), cmp.Compare(c.resourceVersion, other.resourceVersion))
}

// Merge takes the later of each field.
func (r Record) Merge(other Record) Record {
	return Record{
		CertificateExpires: slices.MaxFunc([]time.Time{r.CertificateExpires, other.CertificateExpires}, time.Time.Compare),
		Latest:             slices.MaxFunc([]Certificate{r.Latest, other.Latest}, Certificate.compare),
		CloneSeen:          slices.MaxFunc([]time.Time{r.CloneSeen, other.CloneSeen}, time.Time.Compare),
	}
}

// Annotations returns the fields that are set.
func (r Record) Annotations() map[string]string {
	all := map[string]string{}
	for key, at := range map[string]time.Time{ExpiresAnnotation: r.CertificateExpires, CloneAnnotation: r.CloneSeen} {
		if !at.IsZero() {
			all[key] = at.UTC().Format(time.RFC3339)
		}
	}
	if c := r.Latest; c.ID != "" {
		all[LatestAnnotation] = fmt.Sprint(c.ID, " ", c.Requested.Unix(), " ", c.resourceVersion)
	}
	return all
}

func readRecord(annotations map[string]string) (r Record) {
	r.CertificateExpires, _ = time.Parse(time.RFC3339, annotations[ExpiresAnnotation])
	r.CloneSeen, _ = time.Parse(time.RFC3339, annotations[CloneAnnotation])
	var c Certificate
	var requested int64
	if _, err := fmt.Sscan(annotations[LatestAnnotation], &c.ID, &requested, &c.resourceVersion); err == nil {
		c.Requested = time.Unix(requested, 0)
		r.Latest = c
	}
	return r
}

// An Issuance is a kubelet client certificate in a CSR.
type Issuance struct {
	Certificate
	Host, CSR string
	Expires   time.Time
	// Parent is the ID of the certificate that filed the CSR, or empty.
	Parent string
}

// Issued returns the kubelet client certificate in a CSR, if it has one.
func Issued(request *certv1.CertificateSigningRequest) (issued Issuance, ok bool) {
	block, _ := pem.Decode(request.Status.Certificate)
	if block == nil || request.Spec.SignerName != certv1.KubeAPIServerClientKubeletSignerName {
		return issued, false
	}
	leaf, err := x509.ParseCertificate(block.Bytes)
	if err != nil {
		return issued, false
	}
	issued.ID, issued.Requested = fmt.Sprintf("X509SHA256=%x", sha256.Sum256(leaf.Raw)), request.CreationTimestamp.Time
	issued.resourceVersion, _ = strconv.ParseUint(request.ResourceVersion, 10, 64)
	issued.CSR, issued.Expires, issued.Parent = request.Name, leaf.NotAfter, Presented(request)
	issued.Host, ok = strings.CutPrefix(leaf.Subject.CommonName, names.NodeUser)
	return issued, ok
}

// Presented returns the ID of the client certificate that filed a CSR, or "".
func Presented(request *certv1.CertificateSigningRequest) string {
	if ids := request.Spec.Extra[CredentialID]; len(ids) == 1 && strings.HasPrefix(ids[0], "X509SHA256=") {
		return ids[0]
	}
	return ""
}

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
