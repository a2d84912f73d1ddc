package approver

import (
	"context"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/wallclock"
)

const (
	maxWrites = 16
	// A failed write keeps its place among maxWrites for this long, which bounds
	// the load on a failing API however many requests are pending.
	failedWritePause = time.Second
)

func (l *loop) startWrite(ctx context.Context, r *request, v *verdict) {
	r.phase = busy
	l.writes++
	judged := r.object
	l.helpers.Go(func() {
		err := write(ctx, l.config.Requests, judged, v)
		if ctx.Err() != nil {
			return
		}
		l.post(ctx, func() { l.finishWrite(r, judged, v, err) })
		if err != nil && !isOvertaken(err) {
			wallclock.Sleep(ctx, max(failedWritePause, listwatch.RetryAfter(err)))
		}
		l.post(ctx, func() { l.writes-- })
	})
}

// write sends the resourceVersion that was judged, so it fails if another
// replica or a person came first, or if the name now belongs to another request.
func write(ctx context.Context, client RequestClient, judged *certv1.CertificateSigningRequest, v *verdict) error {
	condition := certv1.CertificateSigningRequestCondition{
		Type: certv1.CertificateDenied, Status: corev1.ConditionTrue,
		Reason: string(v.reason), Message: "certrotor: " + v.message, LastUpdateTime: metav1.Now(),
	}
	if v.action == approve {
		condition.Type = certv1.CertificateApproved
	}
	object := judged.DeepCopy()
	object.Status.Conditions = append(object.Status.Conditions, condition)
	ctx, cancel := context.WithTimeout(ctx, listwatch.RequestTimeout)
	defer cancel()
	_, err := client.UpdateApproval(ctx, object.Name, object, metav1.UpdateOptions{})
	return err
}

func (l *loop) finishWrite(r *request, judged *certv1.CertificateSigningRequest, v *verdict, err error) {
	switch {
	case err == nil:
		l.report(r, v)
		l.forget(r)
	case isOvertaken(err):
		l.config.Logger.Debug("the request changed before the verdict was written", "request", judged.Name, "error", err)
	default:
		l.ledger.countWriteFailure()
		l.config.Logger.Warn("writing a verdict failed; trying again", "request", judged.Name, "node", r.node, "error", withAdvice(err))
	}
	switch {
	case r.phase == gone:
	case r.object != judged && isOvertaken(err):
		l.backlog.enqueue(r)
	default:
		// After a conflict the watch brings the newer version, which ends this wait early.
		l.backlog.backOff(r, listwatch.RetryAfter(err))
	}
}

func isOvertaken(err error) bool { return apierrors.IsConflict(err) || apierrors.IsNotFound(err) }
