package approver

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/certrotor/certrotor/internal/hosts/pin"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/retry"
)

func (l *loop) followPins(ctx context.Context) {
	follow(ctx, l, pin.Stream(l.config.Hosts.Pins), mirror[*corev1.ConfigMap]{
		kind: "pins",
		digest: func(object *corev1.ConfigMap) func() {
			name, stored := object.Name, storedPin{pin.Read(object), object.ResourceVersion}
			return func() {
				l.cluster.putPin(name, stored)
				l.backlog.wake(name)
			}
		},
		names: func() []string { return slices.Collect(maps.Keys(l.cluster.pins)) },
		remove: func(name string) {
			l.cluster.removePin(name)
			// Its key is free now, and a request for any name may wait for that.
			l.wakeAll()
		},
	})
}

func (l *loop) followRevocations(ctx context.Context) {
	set := func(name string, revoked pin.Revocations) {
		if name == pin.RevocationsName {
			l.cluster.revoked, l.cluster.revokedKeys = revoked, revoked.Keys()
			l.wakeAll()
		}
	}
	follow(ctx, l, pin.RevocationStream(l.config.Hosts.Revocations), mirror[*corev1.Secret]{
		kind: "revocations",
		digest: func(secret *corev1.Secret) func() {
			name, revoked := secret.Name, pin.ReadRevocations(secret)
			return func() { set(name, revoked) }
		},
		names:  func() []string { return []string{pin.RevocationsName} },
		remove: func(name string) { set(name, nil) },
	})
}

func (l *loop) wakeAll() { l.backlog.wake(slices.Collect(maps.Keys(l.backlog.byNode))...) }

func (l *loop) readClusterID(ctx context.Context) {
	l.startSource(ctx, errors.New("still reading the cluster's ID"), func(setErr func(error)) {
		log := func(err error) { setErr(l.readFailed(new(retry.Fault), "the namespace kube-system", err)) }
		_ = retry.Loop{Log: log}.Do(ctx, func() error { // It fails only once ctx has ended.
			readCtx, cancel := context.WithTimeout(ctx, listwatch.RequestTimeout)
			defer cancel()
			namespace, err := l.config.Hosts.Namespaces.Get(readCtx, metav1.NamespaceSystem, metav1.GetOptions{})
			if err == nil {
				l.post(ctx, func() { l.cluster.id = string(namespace.UID) })
				setErr(nil)
			}
			return err
		})
	})
}

// startPinning only creates, so of several keys or replicas one wins. The watch then brings the pin that decides the request.
func (l *loop) startPinning(ctx context.Context, r *request, v *verdict) {
	r.phase = busy
	l.cluster.keyHolders[r.host.fingerprint] = r.node
	create := func(ctx context.Context) error {
		_, err := l.config.Hosts.Pins.Create(ctx, pin.New(r.node, r.host.key), metav1.CreateOptions{})
		if apierrors.IsNotFound(err) {
			return fmt.Errorf("there is no namespace %s; apply deploy/hosts", pin.Namespace)
		}
		return err
	}
	l.startWrite(ctx, "the pin of "+r.node, create, func(err error) {
		stored, arrived := l.cluster.pins[r.node]
		if err == nil {
			l.report(r, v)
		} else if !slices.Contains(stored.Fingerprints, r.host.fingerprint) {
			delete(l.cluster.keyHolders, r.host.fingerprint)
		}
		switch {
		case r.phase == gone:
		case arrived:
			l.backlog.enqueue(r)
		case err == nil || isOvertaken(err):
			r.phase = idle
			l.backlog.wakeAt(r, time.Now().Add(r.backoff.Fail()))
		default:
			l.backlog.backOff(r, retry.After(err))
		}
	})
}
