package hosts

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/kube/csrobject"
	"github.com/certrotor/certrotor/internal/names"
	"github.com/certrotor/certrotor/internal/pin"
	"github.com/certrotor/certrotor/internal/retry"
)

const (
	// changeTimeout bounds a whole change to one host. Each change can be run again after it was cut short.
	changeTimeout = 2 * time.Minute
	// usualLifetime is the longest that a signer gives by default.
	usualLifetime = 366 * 24 * time.Hour
	// maxRecords, of the 4,000 or so that fit in the Secret, keeps removals from taking the room that a revocation needs.
	maxRecords = 3000
)

// Revoke cuts a host off, and deletes its Node and its pods. The Eviction says how far that got, even with an error.
// A host without a pin must have a Node or a certificate, so that a mistyped name is noticed.
func (r *Registry) Revoke(ctx context.Context, host string) (Eviction, error) {
	ctx, cancel := context.WithTimeout(ctx, changeTimeout)
	defer cancel()
	if _, wasRevoked := r.revoked[host]; !r.has(host) && !wasRevoked && r.Expiry(host).IsZero() {
		if _, err := get(ctx, r.conn, kube.Nodes(), "", host); err != nil {
			return Eviction{}, fmt.Errorf("%s has no pin, and %w; see certrotor hosts list", host, err)
		}
	}
	revocation := r.revoked[host]
	keys := revocation.Retired
	if current, isPinned := r.pinned[host]; isPinned {
		keys = current.Fingerprints
	}
	revocation.Fingerprints = slices.Compact(slices.Sorted(slices.Values(slices.Concat(revocation.Fingerprints, keys))))
	revocation.Retired, revocation.Until = nil, time.Time{}
	return r.cutOff(ctx, host, revocation)
}

func (r *Registry) cutOff(ctx context.Context, host string, revocation pin.Revocation) (Eviction, error) {
	revocation.Free, revocation.CertificateExpires = false, r.Expiry(host)
	if err := r.store(ctx, host, &revocation); err != nil {
		return Eviction{}, err
	}
	if err := r.enforce(ctx, host); err != nil {
		return Eviction{}, fmt.Errorf("%s gets no further certificate, but its writes may still go through: %w", host, err)
	}
	// The signer would still answer what was approved.
	err := r.deleteCSRs(ctx, host, func(object *certv1.CertificateSigningRequest) bool {
		return csrobject.Condition(object, certv1.CertificateApproved) != nil && len(object.Status.Certificate) == 0
	})
	if err != nil {
		return Eviction{}, err
	}
	return evict(ctx, r.conn, host)
}

func (r *Registry) has(host string) bool {
	_, isPinned := r.pinned[host]
	return isPinned || r.revoked.Blocks(host)
}

// Remove retires a host: its certificates are refused, its pin, Node and pods go, and its name is free.
// A key that is revoked stays so.
func (r *Registry) Remove(ctx context.Context, host string) (Eviction, error) {
	ctx, cancel := context.WithTimeout(ctx, changeTimeout)
	defer cancel()
	if !r.has(host) {
		return Eviction{}, errNoHost(host)
	}
	if err := r.forgetLapsed(ctx); err != nil {
		return Eviction{}, err
	}
	revocation, known := r.revoked[host]
	if !known && len(r.revoked) >= maxRecords {
		return Eviction{}, fmt.Errorf("%d names are on record, and the rest of the room is for revocations; delete the Node, and pass --force", len(r.revoked))
	}
	if !known || !revocation.Until.IsZero() {
		revocation.Until = lastOf(r.Expiry(host), time.Now().Add(usualLifetime)).UTC().Truncate(time.Second)
	}
	if current, isPinned := r.pinned[host]; isPinned && len(revocation.Fingerprints) == 0 {
		revocation.Retired = current.Fingerprints
	}
	evicted, err := r.cutOff(ctx, host, revocation)
	if err == nil {
		err = r.unpin(ctx, host)
	}
	if err == nil {
		err = r.free(ctx, host)
	}
	return evicted, err
}

// Forget deletes a host's pin, and lifts its revocation, if it has one. The earlier hosts of its name stay refused.
func (r *Registry) Forget(ctx context.Context, host string) (lifted bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, changeTimeout)
	defer cancel()
	if !r.has(host) {
		return false, errNoHost(host)
	}
	if err := r.unpin(ctx, host); err != nil || !r.revoked.Blocks(host) {
		return false, err
	}
	var rest *pin.Revocation
	if earlier := r.revoked[host].Earlier; earlier != nil {
		rest = &pin.Revocation{CertificateExpires: r.Expiry(host), Earlier: earlier, Free: true}
	}
	if err := r.store(ctx, host, rest); err != nil {
		return false, err
	}
	return true, r.enforce(ctx, host)
}

// LiftEarlier lifts the refusal of the keys and certificates of a name's earlier hosts, and leaves its present host alone.
func (r *Registry) LiftEarlier(ctx context.Context, host string) error {
	ctx, cancel := context.WithTimeout(ctx, changeTimeout)
	defer cancel()
	rest := new(r.revoked[host])
	if rest.Earlier == nil {
		return fmt.Errorf("the name %s has no earlier host on record; see certrotor hosts list --all", host)
	}
	if rest.Earlier = nil; rest.Free {
		rest = nil
	}
	if err := r.store(ctx, host, rest); err != nil {
		return err
	}
	return r.enforce(ctx, host)
}

func errNoHost(host string) error {
	return fmt.Errorf("there is no host %s; see certrotor hosts list --all", host)
}

func (r *Registry) unpin(ctx context.Context, host string) error {
	if _, isPinned := r.pinned[host]; !isPinned {
		return nil
	}
	return unlessNotFound(r.pins.Delete(ctx, host, metav1.DeleteOptions{}))
}

// free opens a name that is cut off to new certificates only. An approver lists the certificate of
// any CSR for a free name, and trusts that admission has seen who filed one, so the old CSRs go first.
func (r *Registry) free(ctx context.Context, host string) error {
	err := r.deleteCSRs(ctx, host, func(object *certv1.CertificateSigningRequest) bool {
		return object.Spec.Username == names.NodeUser+host || csrobject.IsDecided(object)
	})
	if err != nil {
		return err
	}
	if err := r.unlist(ctx, func(name string) bool { return name == host }); err != nil {
		return err
	}
	freed := r.revoked[host]
	freed.Earlier, freed.Fingerprints, freed.Free = &pin.EarlierHosts{Fingerprints: freed.Keys()}, nil, true
	if err := r.store(ctx, host, &freed); err != nil {
		return err
	}
	return r.enforce(ctx, host)
}

// deleteCSRs deletes, of the CSRs that host filed or that are for its client certificate, those that match.
func (r *Registry) deleteCSRs(ctx context.Context, host string, matches func(*certv1.CertificateSigningRequest) bool) error {
	var matching []string
	err := r.requests.Stream("").Each(ctx, func(object *certv1.CertificateSigningRequest) {
		if matches(object) && (object.Spec.Username == names.NodeUser+host || clientOf(object) == host) {
			matching = append(matching, object.Name)
		}
	})
	for _, name := range matching {
		err = cmp.Or(err, unlessNotFound(r.requests.Delete(ctx, name, metav1.DeleteOptions{})))
	}
	if err != nil {
		return fmt.Errorf("delete the CSRs of %s: %w", host, err)
	}
	return nil
}

// store changes one field of the Secret, so that commands can run side by side. Nil deletes it.
func (r *Registry) store(ctx context.Context, host string, revocation *pin.Revocation) error {
	if r.revoked == nil {
		// This fails if the Secret was lost, when a new one would lift what the policy still refuses.
		if _, err := r.admission.enforce(ctx); err != nil {
			return err
		}
		empty := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: pin.RevocationsName}}
		if _, err := r.secrets.Create(ctx, empty, metav1.CreateOptions{}); err != nil && !apierrors.IsAlreadyExists(err) {
			return withAdvice(err)
		}
	}
	var value []byte
	if revocation != nil {
		value = revocation.Encode()
	}
	patch, _ := json.Marshal(map[string]map[string][]byte{"data": {host: value}})
	secret, err := r.secrets.Patch(ctx, pin.RevocationsName, types.MergePatchType, patch, metav1.PatchOptions{})
	if err != nil {
		return fmt.Errorf("write the revocation of %s: %w", host, err)
	}
	r.setRevocations(pin.ReadRevocations(secret))
	return nil
}

// forgetLapsed drops the removed hosts whose certificates have all expired.
func (r *Registry) forgetLapsed(ctx context.Context) error {
	return retry.OnConflict().Do(ctx, func() error {
		secret, err := r.secrets.Get(ctx, pin.RevocationsName, metav1.GetOptions{})
		if err != nil {
			return unlessNotFound(err)
		}
		revoked, before := pin.ReadRevocations(secret), len(secret.Data)
		maps.DeleteFunc(secret.Data, func(name string, _ []byte) bool {
			return revoked.Reuses(name) && !revoked[name].Until.IsZero() && revoked[name].Until.Before(time.Now())
		})
		if r.setRevocations(pin.ReadRevocations(secret)); len(secret.Data) == before {
			return nil
		}
		if _, err = r.secrets.Update(ctx, secret, metav1.UpdateOptions{}); err != nil {
			return err
		}
		return r.unlist(ctx, func(name string) bool { return revoked.Reuses(name) && !r.revoked.Reuses(name) })
	})
}

// unlist takes names out of the Role of successors. It makes that Role and its binding if they are missing.
func (r *Registry) unlist(ctx context.Context, goes func(name string) bool) error {
	roles := kube.Roles().On(r.conn, pin.Namespace)
	bindings := kube.RoleBindings().On(r.conn, pin.Namespace)
	name := metav1.ObjectMeta{Name: pin.SuccessorsName}
	_, roleErr := roles.Create(ctx, &rbacv1.Role{ObjectMeta: name}, metav1.CreateOptions{})
	_, bindingErr := bindings.Create(ctx, &rbacv1.RoleBinding{
		ObjectMeta: name, RoleRef: rbacv1.RoleRef{Kind: "Role", Name: name.Name}, Subjects: []rbacv1.Subject{{Kind: rbacv1.GroupKind, Name: "system:nodes"}},
	}, metav1.CreateOptions{})
	for _, err := range []error{roleErr, bindingErr} {
		if err != nil && !apierrors.IsAlreadyExists(err) {
			return fmt.Errorf("make the Role %s: %w", name.Name, withAdvice(err))
		}
	}
	return retry.OnConflict().Do(ctx, func() error {
		role, err := roles.Get(ctx, name.Name, metav1.GetOptions{})
		if err == nil {
			role.Rules = slices.DeleteFunc(role.Rules, func(rule rbacv1.PolicyRule) bool { return goes(pin.SuccessorOf(rule)) })
			_, err = roles.Update(ctx, role, metav1.UpdateOptions{})
		}
		return err
	})
}

// enforce returns once the API server treats host as the Secret says.
func (r *Registry) enforce(ctx context.Context, host string) error {
	revoked, err := r.admission.enforce(ctx)
	switch {
	case err != nil:
		return err
	case revoked.Blocks(host):
		return r.admission.await(ctx, host, revokedMessage)
	case revoked.Reuses(host):
		return r.admission.await(ctx, host, earlierMessage)
	}
	return r.admission.await(ctx, host, "")
}

// Enforce makes the cluster agree with the Secret of revocations, whoever wrote that.
// It calls evicted for each revoked host that still had a Node or pods.
func (r *Registry) Enforce(ctx context.Context, evicted func(host string, e Eviction)) error {
	setup, cancel := context.WithTimeout(ctx, changeTimeout)
	defer cancel()
	if err := r.forgetLapsed(setup); err != nil {
		return err
	}
	// The approver may write any rule into the Role, so whoever had its token may have too.
	if err := r.unlist(setup, func(name string) bool { return r.revoked[name].Earlier == nil }); err != nil {
		return err
	}
	names := slices.Sorted(maps.Keys(r.revoked))
	if len(names) == 0 {
		_, err := r.admission.enforce(setup)
		return err
	}
	if err := r.enforce(setup, names[0]); err != nil {
		return err
	}
	inUse, err := namesInUse(setup, r.conn)
	for _, host := range names {
		if r.revoked.Blocks(host) && inUse[host] {
			e, evictErr := evict(ctx, r.conn, host)
			evicted(host, e)
			err = errors.Join(err, evictErr)
		}
	}
	return err
}
