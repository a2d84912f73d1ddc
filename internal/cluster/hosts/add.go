package hosts

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	"golang.org/x/crypto/ssh"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/certrotor/certrotor/internal/pin"
)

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
