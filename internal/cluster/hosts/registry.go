// Package hosts is what "certrotor hosts" does: it pins, lists and revokes the keys of hosts.
package hosts

import (
	"context"
	"fmt"
	"slices"
	"time"

	"golang.org/x/crypto/ssh"
	certv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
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
