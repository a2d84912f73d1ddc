// Package hosts is what "certrotor hosts" does: it pins, lists and revokes the keys of hosts.
package hosts

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sort"
	"time"

	"golang.org/x/crypto/ssh"
	certv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/certrotor/certrotor/hostkey"
	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/kube/csrobject"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/names"
	"github.com/certrotor/certrotor/internal/pin"
)

// A Registry is a cluster's hosts, as one command has read them.
type Registry struct {
	conn      *kube.Conn
	pins      *kube.Resource[*corev1.ConfigMap, *corev1.ConfigMapList]
	secrets   *kube.Resource[*corev1.Secret, *corev1.SecretList]
	requests  *kube.Resource[*certv1.CertificateSigningRequest, *certv1.CertificateSigningRequestList]
	admission admission

	pinned map[string]pin.Pin
	// revoked is nil if there is no Secret.
	revoked pin.Revocations
	// holders has the host of each pinned fingerprint, and revokedKeys that of each revoked one.
	holders, revokedKeys map[string]string
	// offered has the keys that pending requests prove, and issued the last expiry in the requests that are left.
	offered map[offer]ssh.PublicKey
	issued  map[string]time.Time
}

type offer struct{ host, fingerprint string }

// Empty returns a Registry with no cluster, for a dry run of Add.
func Empty() *Registry {
	return &Registry{pinned: map[string]pin.Pin{}, holders: map[string]string{}, offered: map[offer]ssh.PublicKey{}, issued: map[string]time.Time{}}
}

// Read lists the pins, the revocations and the client requests.
func Read(ctx context.Context, conn *kube.Conn) (*Registry, error) {
	r := Empty()
	r.conn, r.admission, r.requests = conn, newAdmission(conn), kube.CSRs().On(conn, "")
	r.pins, r.secrets = kube.ConfigMaps().On(conn, pin.Namespace), kube.Secrets().On(conn, pin.Namespace)
	if err := pin.Stream(r.pins).Each(ctx, func(object *corev1.ConfigMap) { r.putPin(object.Name, pin.Read(object)) }); err != nil {
		return nil, fmt.Errorf("list the pins: %w", err)
	}
	revoked, err := readRevocations(ctx, conn)
	if err != nil {
		return nil, fmt.Errorf("read the revocations: %w", err)
	}
	r.setRevocations(revoked)
	if err := r.requests.Stream("spec.signerName="+certv1.KubeAPIServerClientKubeletSignerName).Each(ctx, r.putRequest); err != nil {
		return nil, fmt.Errorf("list the signing requests: %w", err)
	}
	return r, nil
}

// Conn returns the connection that r was read with.
func (r *Registry) Conn() *kube.Conn { return r.conn }

// readRevocations returns nil if there is no Secret.
func readRevocations(ctx context.Context, conn *kube.Conn) (revoked pin.Revocations, err error) {
	err = pin.RevocationStream(kube.Secrets().On(conn, pin.Namespace)).Each(ctx, func(secret *corev1.Secret) { revoked = pin.ReadRevocations(secret) })
	return revoked, err
}

func (r *Registry) putPin(host string, p pin.Pin) {
	r.pinned[host] = p
	for _, fingerprint := range p.Fingerprints {
		r.holders[fingerprint] = host
	}
}

func (r *Registry) setRevocations(revoked pin.Revocations) {
	r.revoked, r.revokedKeys = revoked, revoked.Keys()
}

func (r *Registry) putRequest(object *certv1.CertificateSigningRequest) {
	if issued, ok := pin.Issued(object); ok {
		r.issued[issued.Host] = lastOf(r.issued[issued.Host], issued.Expires)
	}
	if csrobject.IsDecided(object) {
		return
	}
	if proof, err := hostkey.Verify(object); err == nil && clientOf(object) != "" {
		r.offered[offer{clientOf(object), ssh.FingerprintSHA256(proof.Key)}] = proof.Key
	}
}

// clientOf returns the node whose client certificate a CSR asks for, or "".
func clientOf(object *certv1.CertificateSigningRequest) string {
	if host := csrobject.SubjectNode(object); object.Spec.SignerName == certv1.KubeAPIServerClientKubeletSignerName && isName(host) {
		return host
	}
	return ""
}

// Expiry is that of the host's longest-lived client certificate on record, or zero.
func (r *Registry) Expiry(host string) time.Time {
	return lastOf(r.pinned[host].CertificateExpires, r.revoked[host].CertificateExpires, r.issued[host])
}

func lastOf(times ...time.Time) time.Time { return slices.MaxFunc(times, time.Time.Compare) }

// Name returns text as the agent spells a Node's name.
func Name(text string) (string, error) {
	name := names.Node(text)
	if !isName(name) {
		return "", fmt.Errorf("%.80q cannot be the name of a Node; use up to 253 of a-z, 0-9, dashes and dots", text)
	}
	return name, nil
}

func isName(text string) bool { return len(validation.IsDNS1123Subdomain(text)) == 0 }

func get[T listwatch.Object, L listwatch.List](ctx context.Context, conn *kube.Conn, kind kube.Type[T, L], namespace, name string) (object T, err error) {
	ctx, cancel := context.WithTimeout(ctx, listwatch.RequestTimeout)
	defer cancel()
	return kind.On(conn, namespace).Get(ctx, name, metav1.GetOptions{})
}

func unlessNotFound(err error) error {
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}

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

// AddOptions vary [Registry.Add].
type AddOptions struct {
	// Replace lets new keys take the place of a host's pinned or revoked ones.
	Replace bool
	DryRun  bool
}

// An Addition is what [Registry.Add] did.
type Addition struct {
	Fingerprints []string
	Unchanged    bool
	// FormerExpiry is when the certificate of the name's former host expires, or zero.
	FormerExpiry time.Time
	// FormerIsRefused means that this certificate can read, but not write.
	FormerIsRefused bool
}

// A Conflict is why one host cannot be added, while others can.
type Conflict struct{ error }

func conflict(format string, args ...any) error { return Conflict{fmt.Errorf(format, args...)} }

// Add pins keys for a host.
func (r *Registry) Add(ctx context.Context, host string, keys []ssh.PublicKey, options AddOptions) (Addition, error) {
	object := pin.New(host, keys...)
	wanted := pin.Read(object)
	current, isPinned := r.pinned[host]
	isRevoked := r.revoked.Blocks(host)
	hasAll := true
	for _, fingerprint := range wanted.Fingerprints {
		revokedWith, keyIsRevoked := r.revokedKeys[fingerprint]
		switch holder, isHeld := r.holders[fingerprint]; {
		case keyIsRevoked:
			flag := "--earlier"
			if slices.Contains(r.revoked[revokedWith].Fingerprints, fingerprint) {
				flag = "--force"
			}
			return Addition{}, conflict("the key %s of %s is revoked; give the host a new one, or undo that with: certrotor hosts remove %s %s", fingerprint, host, revokedWith, flag)
		case isHeld && holder != host:
			return Addition{}, conflict("the key %s of %s is also that of %s, so either could pose as the other; give each host a key of its own", fingerprint, host, holder)
		case !slices.Contains(current.Fingerprints, fingerprint):
			hasAll = false
		}
	}
	switch {
	case hasAll && !isRevoked && (!options.Replace || len(current.Fingerprints) == len(wanted.Fingerprints) && current.CloneSeen.IsZero()):
		return Addition{Fingerprints: current.Fingerprints, Unchanged: true}, nil
	case isRevoked && !options.Replace:
		return Addition{}, conflict("%s is revoked; to give its name to new hardware, pass --replace", host)
	case isPinned && !options.Replace:
		return Addition{}, conflict("%s is pinned to another key; for new hardware, pass --replace", host)
	}
	added := Addition{Fingerprints: wanted.Fingerprints, FormerIsRefused: isRevoked || !isPinned && r.revoked.Reuses(host)}
	if isPinned && !hasAll || added.FormerIsRefused {
		added.FormerExpiry = r.Expiry(host)
	}
	if !options.DryRun {
		if err := r.writePin(ctx, object); err != nil {
			return Addition{}, fmt.Errorf("pin %s: %w", host, err)
		}
	}
	r.putPin(host, wanted)
	return added, nil
}

// writePin frees a revoked name last, so that the old key is never admitted in between.
func (r *Registry) writePin(ctx context.Context, object *corev1.ConfigMap) (err error) {
	ctx, cancel := context.WithTimeout(ctx, changeTimeout)
	defer cancel()
	host := object.Name
	if r.revoked.Blocks(host) {
		// Whoever wrote the revocation may have left it unenforced, and the old host must file no further CSR.
		if err := r.enforce(ctx, host); err != nil {
			return err
		}
	}
	object.Annotations = pin.Record{CertificateExpires: r.Expiry(host)}.Annotations()
	if _, isPinned := r.pinned[host]; isPinned {
		object.Annotations[pin.LatestAnnotation], object.Annotations[pin.CloneAnnotation] = "", ""
		patch, _ := json.Marshal(object)
		_, err = r.pins.Patch(ctx, host, types.MergePatchType, patch, metav1.PatchOptions{})
	} else {
		_, err = r.pins.Create(ctx, object, metav1.CreateOptions{})
	}
	if err == nil && r.revoked.Blocks(host) {
		return r.free(ctx, host)
	}
	return withAdvice(err)
}

func withAdvice(err error) error {
	if apierrors.IsNotFound(err) {
		return fmt.Errorf("%w; run: kubectl apply -k deploy/hosts", err)
	}
	return err
}
