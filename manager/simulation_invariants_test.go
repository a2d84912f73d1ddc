package manager_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"slices"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/certrotor/certrotor/internal/kube/csrobject"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/store"
)

// The invariants judge each request and each new certificate as it happens.
// Their methods need the world's lock.
type invariants struct {
	// breach is the first broken invariant.
	breach error

	// newest is the newest certificate that this process has had, and durable the newest in the store.
	newest, durable *x509.Certificate
	rejected        *tls.Certificate
	// judged has the serial numbers of this process's certificates, and writeBegan is zero between writes.
	judged     map[string]bool
	writeBegan time.Time
	// behindSlowWrite means that a certificate may reach the store well after it was judged.
	behindSlowWrite bool

	requests, calls                         int
	requestBudget, changeBudget, callBudget budget
	seen                                    map[string]bool
	latest                                  seenRequest
	keyAtRisk                               bool
}

// A seenRequest has reached the API.
type seenRequest struct {
	name    string
	request *x509.CertificateRequest
	// excused means that it may be given up: it was not needed for a while, or its key could not be stored.
	excused bool
}

// A budget is the time at which all that was spent has been earned back.
type budget struct{ paid time.Time }

func (b *budget) spend(burst int, every time.Duration) bool {
	b.paid = time.Now().Add(max(time.Until(b.paid), 0) + every)
	return time.Until(b.paid) <= time.Duration(burst)*every
}

func (v *invariants) require(holds bool, format string, args ...any) {
	if !holds && v.breach == nil {
		v.breach = fmt.Errorf(format, args...)
	}
}

func (v *invariants) excuse() { v.latest.excused = true }

// disturbed allows for the reaction to one event.
func (v *invariants) disturbed() { v.requestBudget, v.callBudget = budget{}, budget{} }

func (v *invariants) restarted() {
	v.disturbed()
	v.changeBudget, v.newest, v.rejected = budget{}, v.durable, nil
	v.judged = map[string]bool{}
	if v.durable != nil {
		v.judged[v.durable.SerialNumber.String()] = true
	}
}

// storeHangs reports whether the Manager may go on without the store. It counts two writes in a row as one.
func (v *invariants) storeHangs() bool {
	return !v.writeBegan.IsZero() && (v.behindSlowWrite || time.Since(v.writeBegan) >= 5*time.Second)
}

// seeServed takes note of a certificate that is served without having gone to the store.
func (w *world) seeServed() {
	if current := w.process.Current(); current != nil && !w.judged[current.Leaf.SerialNumber.String()] {
		w.require(w.storeHangs(), "a certificate was served before it went to the store")
		w.judged[current.Leaf.SerialNumber.String()], w.newest = true, current.Leaf
	}
}

func (v *invariants) called() {
	v.calls++
	v.require(v.callBudget.spend(25, 3*time.Second), "a flood of API calls")
}

func (v *invariants) holdsLatestAnswer() bool {
	return v.newest != nil && v.latest.request != nil && pemfile.SameKey(v.newest.PublicKey, v.latest.request.PublicKey)
}

// preparing sees each pending key on its way to the store. Once an answered request
// has a successor, a restart may send that, even if the answer was never stored.
func (w *world) preparing(pending *store.Pending) {
	w.keyAtRisk = w.faults.noPending
	if pending != nil && pending.Name != w.latest.name && w.holdsLatestAnswer() {
		w.excuse()
	}
}

func (w *world) requested(object *certv1.CertificateSigningRequest) {
	if w.seen[object.Name] {
		return
	}
	w.seen[object.Name] = true
	w.requests++
	w.seeServed()
	w.require(w.requestBudget.spend(8, 10*time.Second), "a flood of requests")
	request := testpki.Must(csrobject.Parse(object.Spec.Request))
	w.require(slices.Equal(request.DNSNames, w.wanted), "a request for %v while %v is wanted", request.DNSNames, w.wanted)
	if before := w.latest; before.request != nil {
		w.require(!pemfile.SameKey(before.request.PublicKey, request.PublicKey), "a key was used twice")
		if slices.Equal(before.request.DNSNames, request.DNSNames) {
			w.require(w.holdsLatestAnswer() || before.excused || w.isSpent(before.name), "a second request for one certificate")
		} else {
			// A new process cannot know its first request for a change.
			w.require(w.changeBudget.spend(10+1, time.Minute), "flapping names are not held back")
		}
	}
	w.latest = seenRequest{name: object.Name, request: request, excused: w.keyAtRisk || w.storeHangs() || w.skew() != 0}
}

// isSpent reports whether a request was refused, or has an answer that is of no use.
func (w *world) isSpent(name string) bool {
	object, err := w.cluster.CSRs().Get(context.Background(), name, metav1.GetOptions{})
	if err != nil {
		return false
	}
	if slices.ContainsFunc(object.Status.Conditions, isRefusal) || len(object.Status.Certificate) == 0 {
		return slices.ContainsFunc(object.Status.Conditions, isRefusal)
	}
	leaf := testpki.Must(pemfile.Parse(object.Status.Certificate)).Certificates[0]
	request := testpki.Must(csrobject.Parse(object.Spec.Request))
	// One that was too far in the future on arrival may be valid by now.
	postdated := leaf.NotBefore.After(object.CreationTimestamp.Add(5 * time.Minute))
	return postdated || !w.isSound(leaf) || !pemfile.SameKey(leaf.PublicKey, request.PublicKey) || !hasAll(leaf, request.DNSNames)
}

func (w *world) isSound(leaf *x509.Certificate) bool {
	now := w.hostClock.Now()
	return now.Before(leaf.NotAfter) && !leaf.NotBefore.After(now.Add(5*time.Minute)) &&
		leaf.KeyUsage&x509.KeyUsageDigitalSignature != 0 && slices.Contains(leaf.ExtKeyUsage, x509.ExtKeyUsageServerAuth)
}

func hasAll(leaf *x509.Certificate, names []string) bool {
	return !slices.ContainsFunc(names, func(name string) bool { return !slices.Contains(leaf.DNSNames, name) })
}

// accepted sees each certificate on its way to the store.
func (w *world) accepted(pair *tls.Certificate) {
	if w.judged[pair.Leaf.SerialNumber.String()] {
		return // The write is late, or is being repeated.
	}
	w.judged[pair.Leaf.SerialNumber.String()] = true
	old := w.process.Current()
	w.require(old != pair, "a certificate was served before it went to the store")
	w.newest = pair.Leaf
	if w.behindSlowWrite {
		return
	}
	w.require(w.isSound(pair.Leaf), "a bad answer was accepted")
	if old != nil && old != w.rejected && w.isSound(old.Leaf) && old.Leaf.NotAfter.Sub(w.hostClock.Now()) > time.Minute {
		for _, name := range w.wanted {
			w.require(!hasAll(old.Leaf, []string{name}) || hasAll(pair.Leaf, []string{name}), "%s is wanted, and was given up", name)
		}
	}
}

func (v *invariants) stored(leaf *x509.Certificate) { v.durable = leaf }
