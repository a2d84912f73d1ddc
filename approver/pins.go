package approver

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/certrotor/certrotor/internal/kube/csrobject"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/pin"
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

// records are what issued CSRs add to the pins. A CSR is deleted after an hour.
type records struct {
	serialWriter
	unwritten map[string]unwrittenRecord
}

// An unwrittenRecord stays until the watch brings a pin that has it.
type unwrittenRecord struct {
	pin.Record
	// writtenOver is the resourceVersion of the pin that the last write replaced.
	writtenOver string
}

// successors has the certificates that may have to be listed in the Role [pin.SuccessorsName].
type successors struct {
	serialWriter
	unlisted map[string][]pin.Issuance
}

// digestIssuance returns the change that takes note of a decided CSR's client certificate, if it has one.
func (l *loop) digestIssuance(object *certv1.CertificateSigningRequest) func() {
	issued, ok := pin.Issued(object)
	if !ok {
		return func() {}
	}
	approved := csrobject.Condition(object, certv1.CertificateApproved)
	bypassed := approved != nil && approved.Reason == "AutoApproved" && object.CreationTimestamp.After(l.started)
	return func() {
		if bypassed && !l.sawBypass {
			l.sawBypass = true
			l.config.Logger.Warn("host keys can be bypassed: kube-controller-manager has approved a client request; apply deploy/hosts", "node", issued.Host)
		}
		if !l.config.DryRun {
			l.record(issued.Host, pin.Record{CertificateExpires: issued.Expires, Latest: issued.Certificate})
			l.successors.unlisted[issued.Host] = append(l.successors.unlisted[issued.Host], issued)
		}
	}
}

func (l *loop) record(host string, news pin.Record) {
	entry := l.records.unwritten[host]
	entry.Record = entry.Merge(news)
	l.records.unwritten[host] = entry
}

// isSuperseded reports whether r was filed with a certificate that an earlier CSR has replaced.
// One machine always renews with its latest, and one that was wiped presents none.
func (l *loop) isSuperseded(r *request) bool {
	latest := l.cluster.pins[r.node].Merge(l.records.unwritten[r.node].Record).Latest
	return r.host.presented != "" && latest.ID != "" && latest.ID != r.host.presented && !latest.Requested.After(r.object.CreationTimestamp.Time)
}

func (l *loop) noteClone(r *request) {
	l.config.Logger.Warn("a superseded certificate has renewed, so two machines may share this host's key; "+
		"revoke the host, and give each machine a key of its own", "node", r.node, "request", r.object.Name, "key", r.host.fingerprint)
	l.record(r.node, pin.Record{CloneSeen: time.Now().Truncate(time.Second)})
}

// startRecording writes conditionally, so that a replica that lags cannot move a record back.
func (l *loop) startRecording(ctx context.Context) {
	if l.records.busy {
		return
	}
	for host, entry := range l.records.unwritten {
		stored, hasPin := l.cluster.pins[host]
		annotations := stored.Merge(entry.Record).Annotations()
		if !hasPin || maps.Equal(annotations, stored.Annotations()) {
			delete(l.records.unwritten, host)
			continue
		} else if entry.writtenOver != "" && entry.writtenOver == stored.resourceVersion {
			continue
		}
		patch, _ := json.Marshal(metav1.PartialObjectMetadata{ObjectMeta: metav1.ObjectMeta{ResourceVersion: stored.resourceVersion, Annotations: annotations}})
		write := func(ctx context.Context) error {
			_, err := l.config.Hosts.Pins.Patch(ctx, host, types.MergePatchType, patch, metav1.PatchOptions{})
			return err
		}
		l.records.start(ctx, l, "the latest certificate on the pin of "+host, write, func() {
			l.records.unwritten[host] = unwrittenRecord{l.records.unwritten[host].Record, stored.resourceVersion}
		})
		return
	}
}

// startListing lets new certificates write under a name that had an earlier host.
func (l *loop) startListing(ctx context.Context) {
	if l.successors.busy {
		return
	}
	for host, issued := range l.successors.unlisted {
		if !l.cluster.revoked.Reuses(host) || !l.policy.listsSuccessors {
			delete(l.successors.unlisted, host)
			continue
		}
		write := func(ctx context.Context) error {
			return retry.OnConflict().Do(ctx, func() error { return l.list(ctx, host, issued) })
		}
		l.successors.start(ctx, l, "the certificate of "+host+" in the Role "+pin.SuccessorsName, write, func() {
			if l.successors.unlisted[host] = l.successors.unlisted[host][len(issued):]; len(l.successors.unlisted[host]) == 0 {
				delete(l.successors.unlisted, host)
			}
		})
		return
	}
}

// list leaves out a certificate whose CSR is gone, since the earlier host's CSRs are deleted before its name is freed.
func (l *loop) list(ctx context.Context, host string, issued []pin.Issuance) error {
	role, err := l.config.Hosts.Roles.Get(ctx, pin.SuccessorsName, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return fmt.Errorf("there is no such Role in %s; run: certrotor hosts enforce", pin.Namespace)
	} else if err != nil {
		return err
	}
	var current []pin.Issuance
	for _, one := range issued {
		found, err := l.config.Requests.List(ctx, metav1.ListOptions{FieldSelector: listwatch.ByName(one.CSR)})
		if err != nil {
			return err
		}
		if slices.ContainsFunc(found.Items, func(object certv1.CertificateSigningRequest) bool {
			again, _ := pin.Issued(&object)
			return again.ID == one.ID
		}) {
			current = append(current, one)
		}
	}
	if pin.ListSuccessor(role, host, current) {
		_, err = l.config.Hosts.Roles.Update(ctx, role, metav1.UpdateOptions{})
	}
	return err
}
