package approver

import (
	"context"
	"errors"
	"slices"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/internal/wallclock"
)

const (
	maxWrites = 16
	// A failed write keeps its place among maxWrites for this long, which bounds
	// the load on a failing API however many requests are pending.
	failedWritePause = time.Second

	waitingCondition certv1.RequestConditionType = "Waiting"
)

// startWrite runs write on a goroutine of its own, and then finish on the loop's.
func (l *loop) startWrite(ctx context.Context, what string, write func(context.Context) error, finish func(error)) {
	l.writes++
	l.helpers.Go(func() {
		writeCtx, cancel := context.WithTimeout(ctx, listwatch.RequestTimeout)
		err := write(writeCtx)
		cancel()
		if ctx.Err() != nil {
			return
		}
		failed := err != nil && !isOvertaken(err)
		l.post(ctx, func() {
			if l.writeFault.Set(err) && failed {
				l.config.Logger.Warn("a write failed; trying again", "write", what, "error", l.withAdvice(err))
			}
			finish(err)
		})
		if failed {
			l.stats.countWriteFailure()
			wallclock.Sleep(ctx, max(failedWritePause, retry.After(err)))
		}
		l.post(ctx, func() { l.writes-- })
	})
}

// A serialWriter makes one write at a time, and pauses after one that fails.
type serialWriter struct {
	busy    bool
	backoff retry.Counter
}

// start calls done on the loop's goroutine if write succeeds.
func (w *serialWriter) start(ctx context.Context, l *loop, what string, write func(context.Context) error, done func()) {
	w.busy = true
	l.startWrite(ctx, what, write, func(err error) {
		if err == nil {
			w.busy = false
			w.backoff.Reset()
			done()
			return
		}
		pause := w.backoff.FailAfter(retry.After(err))
		l.helpers.Go(func() {
			wallclock.Sleep(ctx, pause)
			l.post(ctx, func() { w.busy = false })
		})
	})
}

func (l *loop) startVerdict(ctx context.Context, r *request, v *verdict) {
	r.phase = busy
	judged, isClone := r.object, v.reason == hostKeyPinned && l.isSuperseded(r)
	write := func(ctx context.Context) error { return l.writeVerdict(ctx, judged, v) }
	l.startWrite(ctx, "the verdict on "+judged.Name, write, func(err error) {
		// Only a replica whose write succeeded is sure that it had not yet seen this CSR's own certificate.
		if err == nil && isClone {
			l.noteClone(r)
		}
		if err == nil && v.action != wait {
			l.report(r, v)
			l.forget(r)
		}
		switch {
		case r.phase == gone:
		case err == nil:
			r.note = v.text()
			l.backlog.enqueue(r)
		case r.object != judged && isOvertaken(err):
			l.backlog.enqueue(r)
		default:
			// After a conflict the watch brings the newer version, which ends this wait early.
			l.backlog.backOff(r, retry.After(err))
		}
	})
}

// writeVerdict sends the resourceVersion that was judged, so it fails if another
// replica or a person came first, or if the name now belongs to another request.
func (l *loop) writeVerdict(ctx context.Context, judged *certv1.CertificateSigningRequest, v *verdict) (err error) {
	object := judged.DeepCopy()
	if len(object.Spec.Request) == 0 {
		if object, err = readAgain(ctx, l.config.Requests, judged); err != nil {
			return err
		}
	}
	kind := map[action]certv1.RequestConditionType{approve: certv1.CertificateApproved, deny: certv1.CertificateDenied, wait: waitingCondition}[v.action]
	others := slices.DeleteFunc(object.Status.Conditions, func(c certv1.CertificateSigningRequestCondition) bool { return c.Type == waitingCondition })
	object.Status.Conditions = append(others, certv1.CertificateSigningRequestCondition{
		Type: kind, Status: corev1.ConditionTrue, Reason: string(v.reason), Message: v.text(), LastUpdateTime: metav1.Now(),
	})
	_, err = l.config.Requests.UpdateApproval(ctx, object.Name, object, metav1.UpdateOptions{})
	return err
}

func readAgain(ctx context.Context, client RequestClient, judged *certv1.CertificateSigningRequest) (*certv1.CertificateSigningRequest, error) {
	list, err := client.List(ctx, metav1.ListOptions{FieldSelector: listwatch.ByName(judged.Name)})
	if err != nil {
		return nil, err
	}
	for _, object := range list.Items {
		if object.Name == judged.Name && object.ResourceVersion == judged.ResourceVersion {
			return &object, nil
		}
	}
	return nil, apierrors.NewConflict(certv1.Resource("certificatesigningrequests"), judged.Name, errors.New("it has changed"))
}

// isOvertaken reports whether another writer came first.
func isOvertaken(err error) bool {
	return apierrors.IsConflict(err) || apierrors.IsNotFound(err) || apierrors.IsAlreadyExists(err)
}
