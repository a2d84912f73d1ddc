package approver

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/fields"

	"github.com/certrotor/certrotor/internal/kube/csrobject"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/internal/wallclock"
)

// A mirror is the loop's copy of one kind of object.
type mirror[T listwatch.Object] struct {
	kind string
	// digest does the costly work on an object, and returns the change that stores it.
	digest func(T) (store func())
	names  func() []string
	remove func(name string)
}

// follow keeps m current until ctx ends. Only digest runs outside the loop's goroutine.
func follow[T listwatch.Object, L listwatch.List](ctx context.Context, l *loop, stream listwatch.Stream[T, L], m mirror[T]) {
	l.startSource(ctx, errListing(m.kind), func(setErr func(error)) {
		stream.Resume = true
		var listed map[string]bool
		var currentSince time.Time
		var gap error
		var fault retry.Fault
		for event, err := range stream.Events(ctx) {
			switch {
			case err != nil:
				setErr(l.readFailed(&fault, m.kind, err))
			case event.Kind == listwatch.Current:
				currentSince, fault = time.Now(), retry.Fault{}
				setErr(nil)
			case event.Kind == listwatch.Interrupted:
				// A watch that ends as soon as it is open continues the same gap.
				if gap == nil || !currentSince.IsZero() && time.Since(currentSince) >= renewalTime {
					gap = newInterruption(m.kind)
				}
				currentSince = time.Time{}
				setErr(gap)
			case event.Kind == listwatch.Listing:
				listed = map[string]bool{}
				setErr(errListing(m.kind))
			case event.Kind == listwatch.Listed:
				present := listed
				listed = nil
				l.post(ctx, func() { m.keepOnly(present) })
			case len(event.Object.GetName()) > maxNameBytes:
			case event.Kind == listwatch.Deleted:
				name := event.Object.GetName()
				l.post(ctx, func() { m.remove(name) })
			default:
				if listed != nil {
					listed[event.Object.GetName()] = true
				}
				l.post(ctx, m.digest(event.Object))
			}
		}
	})
}

func (m mirror[T]) keepOnly(present map[string]bool) {
	for _, name := range m.names() {
		if !present[name] {
			m.remove(name)
		}
	}
}

func (l *loop) followNodes(ctx context.Context) {
	follow(ctx, l, listwatch.Stream[*corev1.Node, *corev1.NodeList]{API: l.config.Nodes}, mirror[*corev1.Node]{
		kind: "Nodes",
		digest: func(node *corev1.Node) func() {
			name, summary := node.Name, summarize(node)
			return func() { l.backlog.wake(l.cluster.put(name, summary)...) }
		},
		names:  func() []string { return slices.Collect(maps.Keys(l.cluster.nodes)) },
		remove: func(name string) { l.backlog.wake(l.cluster.remove(name)...) },
	})
}

func (l *loop) followRequests(ctx context.Context, signer string) {
	stream := listwatch.Stream[*certv1.CertificateSigningRequest, *certv1.CertificateSigningRequestList]{
		API: l.config.Requests, FieldSelector: fields.OneTermEqualSelector("spec.signerName", signer).String(),
	}
	remove := func(name string) { l.forget(l.backlog.byKey[requestKey{signer, name}]) }
	follow(ctx, l, stream, mirror[*certv1.CertificateSigningRequest]{
		kind: "signing requests",
		digest: func(object *certv1.CertificateSigningRequest) func() {
			if object.Spec.SignerName != signer {
				return func() {}
			}
			if !csrobject.IsDecided(object) || l.config.issuer() != nil && csrobject.AwaitsSigner(object) {
				r := l.policy.newRequest(object)
				return func() { l.admit(r) }
			}
			name, observe := object.Name, l.digestIssuance(object)
			return func() {
				remove(name)
				observe()
			}
		},
		names: func() (names []string) {
			for key := range l.backlog.byKey {
				names = append(names, key.name)
			}
			return names
		},
		remove: remove,
	})
}

// admit adds a request, or updates the one that it is a later version of. A spec never changes.
func (l *loop) admit(r *request) {
	known := l.backlog.byKey[keyOf(r.object)]
	switch {
	case known == nil || known.object.UID != r.object.UID || known.sum != r.sum:
		l.forget(known)
		l.backlog.add(r)
		l.stats.open(r)
	case known.object.ResourceVersion != r.object.ResourceVersion:
		known.update(r)
		if known.phase == delayed {
			l.backlog.enqueue(known)
		}
	}
}

func errListing(kind string) error { return fmt.Errorf("still listing %s", kind) }

// readFailed explains err, and logs it unless fault has it already.
func (l *loop) readFailed(fault *retry.Fault, what string, err error) error {
	err = fmt.Errorf("cannot watch %s: %w", what, l.withAdvice(err))
	if fault.Set(err) {
		l.config.Logger.Warn("reading from the API failed; trying again", "error", err)
	}
	return err
}

func (l *loop) withAdvice(err error) error {
	switch {
	case apierrors.IsForbidden(err) && l.config.Custom != nil:
		return fmt.Errorf("%w; grant the rights in docs/signer.md", err)
	case apierrors.IsForbidden(err) && l.config.Hosts != nil:
		return fmt.Errorf("%w; grant the roles in deploy/approver/rbac.yaml and deploy/hosts/approver.yaml", err)
	case apierrors.IsForbidden(err):
		return fmt.Errorf("%w; grant the roles in deploy/approver/rbac.yaml", err)
	case apierrors.IsUnauthorized(err):
		return fmt.Errorf("%w; renew the approver's credentials", err)
	}
	return err
}

const (
	// pingInterval is the pause between pings, and how long each may take.
	pingInterval = 5 * time.Second
	// renewalTime is how long a watch may take to open again before Status tells of it.
	renewalTime = time.Second
)

// startSource runs something that verdicts rely on. Nothing is judged until it calls setErr with nil.
func (l *loop) startSource(ctx context.Context, initial error, run func(setErr func(error))) {
	i := len(l.sourceErrs)
	l.sourceErrs = append(l.sourceErrs, initial)
	l.helpers.Go(func() {
		run(func(err error) { l.post(ctx, func() { l.sourceErrs[i] = err }) })
	})
}

// An interruption is the gap between two watches. Nothing is judged in it, but a short one is routine.
type interruption struct {
	kind  string
	since time.Time
}

func newInterruption(kind string) error { return interruption{kind, time.Now()} }

func (i interruption) Error() string {
	return "the watch of " + i.kind + " has ended, and is not restored yet"
}

// unlessRoutine returns nil for a watch that is only being renewed.
func unlessRoutine(err error) error {
	if gap, ok := errors.AsType[interruption](err); ok && time.Since(gap.since) < renewalTime {
		return nil
	}
	return err
}

func (l *loop) followIssuer(ctx context.Context, issuer Issuer) {
	l.startSource(ctx, errors.New("still reading the CA"), func(setErr func(error)) {
		for range latest.Changes(ctx, issuer.Changed) {
			setErr(issuer.Ready())
		}
	})
}

// followPings notices an API server that hangs: to a watch, that looks like a cluster at rest.
func (l *loop) followPings(ctx context.Context) {
	l.startSource(ctx, nil, func(setErr func(error)) {
		var fault retry.Fault
		for pause := pingInterval; ; {
			wallclock.Sleep(ctx, pause)
			pingCtx, cancel := context.WithTimeout(ctx, pingInterval)
			err := l.config.Ping(pingCtx)
			cancel()
			if ctx.Err() != nil {
				return
			}
			pause = pingInterval
			if err != nil {
				err, pause = fmt.Errorf("the API server does not answer: %w", err), time.Second
			}
			if fault.Set(err) {
				if err != nil {
					l.config.Logger.Warn("judging is paused", "error", err)
				}
				setErr(err)
			}
		}
	})
}
