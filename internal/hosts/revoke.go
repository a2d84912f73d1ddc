package hosts

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/certrotor/certrotor/internal/hosts/pin"
	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
)

// Revoke cuts a host off, and returns when its client certificate expires, or zero if none is on record.
// A host without a pin must have a Node or a certificate, so that a mistyped name is noticed.
func (r *Registry) Revoke(ctx context.Context, host string) (expires time.Time, err error) {
	ctx, cancel := context.WithTimeout(ctx, listwatch.RequestTimeout)
	defer cancel()
	expires = r.expiry(host)
	if !r.has(host) && expires.IsZero() {
		if _, err := get(ctx, r.conn, kube.Nodes(), "", host); err != nil {
			return expires, fmt.Errorf("%s has no pin, and %w; see certrotor hosts list", host, err)
		}
	}
	fingerprints := slices.Concat(r.pinned[host].Fingerprints, r.revoked[host].Fingerprints)
	slices.Sort(fingerprints)
	value, err := pin.Revocation{Fingerprints: slices.Compact(fingerprints), CertificateExpires: expires}.Encode()
	if err != nil {
		return expires, err
	}
	return expires, r.setRevocation(ctx, host, value)
}

func (r *Registry) has(host string) bool {
	_, isPinned := r.pinned[host]
	_, isRevoked := r.revoked[host]
	return isPinned || isRevoked
}

// Remove forgets a host, and returns what Revoke does. Without force it keeps a
// revocation until the certificate is known to have expired, since that could write again.
func (r *Registry) Remove(ctx context.Context, host string, force bool) (expires time.Time, err error) {
	ctx, cancel := context.WithTimeout(ctx, listwatch.RequestTimeout)
	defer cancel()
	expires = r.expiry(host)
	_, isPinned := r.pinned[host]
	_, isRevoked := r.revoked[host]
	switch {
	case !r.has(host):
		return expires, fmt.Errorf("there is no host %s; see certrotor hosts list", host)
	case isRevoked && !force && expires.IsZero():
		return expires, fmt.Errorf("%s is revoked, and may still have a valid certificate; to let that write again, pass --force", host)
	case isRevoked && !force && expires.After(time.Now()):
		return expires, fmt.Errorf("%s is revoked, and its certificate is valid until %s; remove it after that, or let it write again with --force",
			host, expires.UTC().Format(time.RFC3339))
	}
	if isPinned {
		err = r.pins.Delete(ctx, host, metav1.DeleteOptions{})
	}
	if isRevoked && err == nil {
		err = r.setRevocation(ctx, host, nil)
	}
	return expires, err
}

// setRevocation changes one key of the Secret, so that commands can run side by side. A nil value lifts it.
func (r *Registry) setRevocation(ctx context.Context, host string, value []byte) error {
	empty := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: pin.RevocationsName}}
	if r.revoked == nil {
		if _, err := r.secrets.Create(ctx, empty, metav1.CreateOptions{}); err != nil && !apierrors.IsAlreadyExists(err) {
			return withAdvice(err)
		}
	}
	patch, _ := json.Marshal(map[string]map[string][]byte{"data": {host: value}})
	_, err := r.secrets.Patch(ctx, pin.RevocationsName, types.MergePatchType, patch, metav1.PatchOptions{})
	return err
}
