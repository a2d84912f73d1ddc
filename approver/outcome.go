package approver

import (
	"context"
	"fmt"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/certrotor/certrotor/internal/hosts/pin"
	"github.com/certrotor/certrotor/internal/kube/csrobject"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/internal/wallclock"
)

// An outcome is what a decided request tells about a host's client certificate.
type outcome struct {
	host    string
	expires time.Time
	// bypassedAt is when kube-controller-manager approved it, or zero.
	bypassedAt time.Time
}

func outcomeOf(object *certv1.CertificateSigningRequest) (o outcome) {
	host, expires, issued := pin.Issued(object)
	if !issued {
		return o
	}
	o.host, o.expires = host, expires
	if approved := csrobject.Condition(object, certv1.CertificateApproved); approved != nil && approved.Reason == "AutoApproved" {
		o.bypassedAt = object.CreationTimestamp.Time
	}
	return o
}

// expiries are to be written on the pins. A request is deleted after an hour,
// and "hosts revoke" must be able to say how long a certificate lasts.
type expiries struct {
	unrecorded map[string]time.Time
	busy       bool
	backoff    retry.Counter
}

func (l *loop) observe(o outcome) {
	if !l.config.DryRun && o.expires.After(l.expiries.unrecorded[o.host]) {
		l.expiries.unrecorded[o.host] = o.expires
	}
	if !l.sawBypass && o.bypassedAt.After(l.started) {
		l.sawBypass = true
		l.config.Logger.Warn("host keys can be bypassed: kube-controller-manager has approved a client request; apply deploy/hosts", "node", o.host)
	}
}

// startRecording writes one expiry at a time, since no host waits for it.
func (l *loop) startRecording(ctx context.Context) {
	e := &l.expiries
	if e.busy {
		return
	}
	for host, expires := range e.unrecorded {
		stored, hasPin := l.cluster.pins[host]
		if !hasPin || !expires.After(stored.CertificateExpires) {
			delete(e.unrecorded, host)
			continue
		}
		e.busy = true
		write := func(ctx context.Context) error { return l.recordExpiry(ctx, host, stored.resourceVersion, expires) }
		l.startWrite(ctx, "the certificate's expiry on the pin of "+host, write, func(err error) { l.finishRecording(ctx, host, expires, err) })
		return
	}
}

// recordExpiry is conditional, so that a replica that lags cannot move the time back.
func (l *loop) recordExpiry(ctx context.Context, host, resourceVersion string, expires time.Time) error {
	patch := fmt.Appendf(nil, `{"metadata":{"resourceVersion":%q,"annotations":{%q:%q}}}`,
		resourceVersion, pin.ExpiresAnnotation, expires.UTC().Format(time.RFC3339))
	_, err := l.config.Hosts.Pins.Patch(ctx, host, types.MergePatchType, patch, metav1.PatchOptions{})
	return err
}

func (l *loop) finishRecording(ctx context.Context, host string, expires time.Time, err error) {
	e := &l.expiries
	if err != nil {
		pause := e.backoff.Fail()
		l.helpers.Go(func() {
			wallclock.Sleep(ctx, pause)
			l.post(ctx, func() { e.busy = false })
		})
		return
	}
	e.busy = false
	e.backoff.Reset()
	if e.unrecorded[host].Equal(expires) {
		delete(e.unrecorded, host)
	}
}
