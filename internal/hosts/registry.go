// Package hosts is what "certrotor hosts" does: it pins, lists and revokes the keys of hosts.
package hosts

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"golang.org/x/crypto/ssh"
	certv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/certrotor/certrotor/hostkey"
	"github.com/certrotor/certrotor/internal/hosts/pin"
	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/kube/csrobject"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/names"
)

// A Registry is a cluster's hosts, as one command has read them.
type Registry struct {
	conn    *kube.Conn
	pins    *kube.Resource[*corev1.ConfigMap, *corev1.ConfigMapList]
	secrets *kube.Resource[*corev1.Secret, *corev1.SecretList]

	pinned  map[string]pin.Pin
	revoked map[string]pin.Revocation
	// holders has the host of each pinned or revoked fingerprint.
	holders map[string]string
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
	pins, pinsErr := kube.ConfigMaps().On(conn, pin.Namespace)
	secrets, secretsErr := kube.Secrets().On(conn, pin.Namespace)
	requests, requestsErr := kube.CSRs().On(conn, "")
	if err := cmp.Or(pinsErr, secretsErr, requestsErr); err != nil {
		return nil, err
	}
	r := Empty()
	r.conn, r.pins, r.secrets = conn, pins, secrets
	if err := pin.Stream(pins).Each(ctx, func(object *corev1.ConfigMap) { r.putPin(object.Name, pin.Read(object)) }); err != nil {
		return nil, fmt.Errorf("list the pins: %w", err)
	}
	if err := pin.RevocationStream(secrets).Each(ctx, r.putRevocations); err != nil {
		return nil, fmt.Errorf("read the revocations: %w", err)
	}
	stream := listwatch.Stream[*certv1.CertificateSigningRequest, *certv1.CertificateSigningRequestList]{
		API: requests, FieldSelector: "spec.signerName=" + certv1.KubeAPIServerClientKubeletSignerName,
	}
	if err := stream.Each(ctx, r.putRequest); err != nil {
		return nil, fmt.Errorf("list the signing requests: %w", err)
	}
	return r, nil
}

func (r *Registry) putPin(host string, p pin.Pin) {
	r.pinned[host] = p
	for _, fingerprint := range p.Fingerprints {
		r.holders[fingerprint] = host
	}
}

func (r *Registry) putRevocations(secret *corev1.Secret) {
	r.revoked = pin.Revocations(secret)
	for host, revocation := range r.revoked {
		for _, fingerprint := range revocation.Fingerprints {
			r.holders[fingerprint] = host
		}
	}
}

func (r *Registry) putRequest(object *certv1.CertificateSigningRequest) {
	if host, expires, ok := pin.Issued(object); ok {
		r.issued[host] = latest(r.issued[host], expires)
	}
	if csrobject.IsDecided(object) {
		return
	}
	request, requestErr := csrobject.Parse(object.Spec.Request)
	proof, proofErr := hostkey.Verify(object)
	if requestErr != nil || proofErr != nil {
		return
	}
	host, isNode := strings.CutPrefix(request.Subject.CommonName, "system:node:")
	if isNode && isName(host) {
		r.offered[offer{host, ssh.FingerprintSHA256(proof.Key)}] = proof.Key
	}
}

// expiry is that of the host's longest-lived client certificate on record, or zero.
func (r *Registry) expiry(host string) time.Time {
	return latest(r.pinned[host].CertificateExpires, r.revoked[host].CertificateExpires, r.issued[host])
}

func latest(times ...time.Time) time.Time { return slices.MaxFunc(times, time.Time.Compare) }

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
	client, err := kind.On(conn, namespace)
	if err != nil {
		return object, err
	}
	return client.Get(ctx, name, metav1.GetOptions{})
}
