package fleet

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/util/flowcontrol"

	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/internal/wallclock"
)

const (
	// A report is written once it has stood for settleTime, so that a rotation is one write.
	settleTime, settleRounds = 500 * time.Millisecond, 6
	// After writeBurst writes there is one for each writeInterval.
	writeBurst, writeInterval = 6, 10 * time.Second
)

// A write is the latest report that went out, and the Node as it was before.
type write struct {
	text   string
	before *corev1.Node
}

// isOutdated allows for a watch that has not shown the write yet.
func (w write) isOutdated(object *corev1.Node, text string) bool {
	if object == w.before {
		return object != nil && text != w.text
	}
	return object != nil && text != object.Annotations[ReportAnnotation]
}

func (m *Member) keepReport(ctx context.Context) error {
	_, nodes, err := connect(m.Node.RESTConfig())
	if err != nil {
		return err
	}
	var (
		limiter  = flowcontrol.NewTokenBucketRateLimiter(float32(1/writeInterval.Seconds()), writeBurst)
		failures retry.Counter
		fault    retry.Fault
		last     write
	)
	for ctx.Err() == nil {
		objectChanged, nodeChanged, progressChanged := m.Node.ObjectChanged(), m.Node.StatusChanged(), m.progress.Changed()
		clientChanged, servingChanged := statusChanged(m.Node.Client()), statusChanged(m.Node.Serving())
		var othersChanged <-chan struct{}
		if m.Others != nil {
			othersChanged = m.OthersChanged()
		}
		if !last.isOutdated(m.Node.Object(), m.report().encode()) {
			select {
			case <-ctx.Done():
			case <-objectChanged:
			case <-nodeChanged:
			case <-progressChanged:
			case <-clientChanged:
			case <-servingChanged:
			case <-othersChanged:
			case <-m.caFaultChanged:
			}
			continue
		}
		m.settle(ctx)
		_ = limiter.Wait(ctx)
		next := write{m.report().encode(), m.Node.Object()}
		if !last.isOutdated(next.before, next.text) {
			continue
		}
		err := annotate(ctx, nodes, next.before.Name, ReportAnnotation, next.text)
		fault.Set(err, func() {
			if err != nil && ctx.Err() == nil {
				m.Logger.Warn("cannot write the report on the Node; will try again", "error", err)
			}
		})
		if err != nil {
			wallclock.Sleep(ctx, max(failures.Fail(), listwatch.RetryAfter(err)))
			continue
		}
		last = next
		failures.Reset()
	}
	return nil
}

// settle returns once the report has stopped changing, or has changed for too long.
func (m *Member) settle(ctx context.Context) {
	text := m.report().encode()
	for round, previous := 0, ""; text != previous && round < settleRounds; round++ {
		wallclock.Sleep(ctx, settleTime)
		previous, text = text, m.report().encode()
	}
}
