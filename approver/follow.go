package approver

import (
	"bytes"
	"context"
	"fmt"
	"maps"
	"slices"

	certv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"

	"github.com/certrotor/certrotor/internal/kube/listwatch"
)

// A mirror is the loop's copy of one kind of object.
type mirror[T listwatch.Object] struct {
	kind string
	// err is nil while the copy is complete and current.
	err *error
	// digest does the costly work on an object, and returns the change that stores it.
	digest func(T) (name string, store func())
	names  func() []string
	remove func(name string)
}

// follow keeps m current until ctx ends. Only digest runs outside the loop's goroutine.
func follow[T listwatch.Object, L listwatch.List](ctx context.Context, l *loop, stream listwatch.Stream[T, L], m mirror[T]) {
	var listed map[string]bool
	for event, err := range stream.Events(ctx) {
		switch {
		case err != nil:
			err = l.warnOfRead(m.kind, err)
			l.post(ctx, func() { *m.err = err })
		case event.Kind == listwatch.Listing:
			listed = map[string]bool{}
			l.post(ctx, func() { *m.err = errListing(m.kind) })
		case event.Kind == listwatch.Listed:
			present := listed
			listed = nil
			l.post(ctx, func() {
				for _, name := range m.names() {
					if !present[name] {
						m.remove(name)
					}
				}
				*m.err = nil
			})
		case event.Kind == listwatch.Deleted:
			name, _ := m.digest(event.Object)
			l.post(ctx, func() { m.remove(name) })
		default:
			name, store := m.digest(event.Object)
			if listed != nil {
				listed[name] = true
			}
			l.post(ctx, store)
		}
	}
}

// smallPages lists few Nodes at a time. A Node takes tens of KiB until it is
// digested, so the size of a page shows in the approver's peak memory.
type smallPages struct{ NodeClient }

func (c smallPages) List(ctx context.Context, options metav1.ListOptions) (*corev1.NodeList, error) {
	options.Limit = 50
	return c.NodeClient.List(ctx, options)
}

func (l *loop) followNodes(ctx context.Context) {
	follow(ctx, l, listwatch.Stream[*corev1.Node, *corev1.NodeList]{API: smallPages{l.config.Nodes}}, mirror[*corev1.Node]{
		kind: "Nodes", err: &l.nodesErr,
		digest: func(node *corev1.Node) (string, func()) {
			name, addresses := node.Name, statusAddresses(node)
			return name, func() { l.backlog.wake(l.cluster.put(name, addresses)...) }
		},
		names:  func() []string { return slices.Collect(maps.Keys(l.cluster.addresses)) },
		remove: func(name string) { l.backlog.wake(l.cluster.remove(name)...) },
	})
}

func (l *loop) followRequests(ctx context.Context) {
	stream := listwatch.Stream[*certv1.CertificateSigningRequest, *certv1.CertificateSigningRequestList]{
		API:           l.config.Requests,
		FieldSelector: fields.OneTermEqualSelector("spec.signerName", certv1.KubeletServingSignerName).String(),
	}
	remove := func(name string) { l.forget(l.backlog.byName[name]) }
	follow(ctx, l, stream, mirror[*certv1.CertificateSigningRequest]{
		kind: "signing requests", err: &l.requestsErr,
		digest: func(object *certv1.CertificateSigningRequest) (string, func()) {
			name := object.Name
			if object.Spec.SignerName != certv1.KubeletServingSignerName || slices.ContainsFunc(object.Status.Conditions, isFinal) {
				return name, func() { remove(name) }
			}
			r := &request{claim: l.policy.inspect(object.Spec), object: object.DeepCopy()}
			// The server keeps the managed fields when an update leaves them out.
			r.object.ManagedFields = nil
			return name, func() { l.admit(r) }
		},
		names:  func() []string { return slices.Collect(maps.Keys(l.backlog.byName)) },
		remove: remove,
	})
}

func isFinal(condition certv1.CertificateSigningRequestCondition) bool {
	return condition.Type == certv1.CertificateApproved || condition.Type == certv1.CertificateDenied || condition.Type == certv1.CertificateFailed
}

// admit adds a request, or updates the one that it is a later version of. A spec never changes.
func (l *loop) admit(r *request) {
	known := l.backlog.byName[r.object.Name]
	switch {
	case known == nil || known.object.UID != r.object.UID || !bytes.Equal(known.object.Spec.Request, r.object.Spec.Request):
		l.forget(known)
		l.backlog.add(r)
		l.ledger.open(r)
	case known.object.ResourceVersion != r.object.ResourceVersion:
		if known.object = r.object; known.phase == delayed {
			l.backlog.enqueue(known)
		}
	}
}

func errListing(kind string) error { return fmt.Errorf("still listing %s", kind) }

func (l *loop) warnOfRead(what string, err error) error {
	err = fmt.Errorf("cannot watch %s: %w", what, withAdvice(err))
	l.config.Logger.Warn("reading from the API failed; trying again", "error", err)
	return err
}

func withAdvice(err error) error {
	switch {
	case apierrors.IsForbidden(err):
		return fmt.Errorf("%w; grant the roles in deploy/approver/rbac.yaml", err)
	case apierrors.IsUnauthorized(err):
		return fmt.Errorf("%w; renew the approver's credentials", err)
	}
	return err
}
