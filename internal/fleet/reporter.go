package fleet

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"slices"
	"sort"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/util/flowcontrol"

	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/manager"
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

func (m *Member) report() Report {
	cas, taken := m.trusted(), m.progress.Load()
	// The newest come first, since a very long list is cut.
	slices.SortStableFunc(cas, func(a, b *x509.Certificate) int { return b.NotBefore.Compare(a.NotBefore) })
	r := Report{CAs: cas.keyIDs(), RenewID: taken.ID, Renewing: len(taken.remaining(m.serials())) > 0}
	kubeconfigErr := m.Node.Status().KubeconfigErr
	if kubeconfigErr != nil {
		r.CAs = nil // The kubeconfig's readers may lack them, so no gate must open.
	}
	if err := errors.Join(m.CAErr(), kubeconfigErr); err != nil {
		r.Problem = err.Error()
	}
	r.Certificates = describeAll(m.managers(), cas)
	if m.Others != nil {
		r.Certificates = append(r.Certificates, slices.DeleteFunc(describeAll(m.Others(), cas), Certificate.isNodes)...)
	}
	return r
}

// describeAll puts first the certificates that are in trouble, and then those that expire first.
func describeAll(managers map[string]*manager.Manager, cas CAs) (all []Certificate) {
	for name, each := range managers {
		all = append(all, describe(name, each, cas))
	}
	sort.Slice(all, func(i, j int) bool {
		a, b := &all[i], &all[j]
		return cmp.Or(cmp.Compare(b.Problem, a.Problem), cmp.Compare(b.Request, a.Request), a.NotAfter.Compare(b.NotAfter), cmp.Compare(a.Name, b.Name)) < 0
	})
	return all
}

func describe(name string, m *manager.Manager, cas CAs) Certificate {
	pair, s := m.Current(), m.Status()
	c := Certificate{Name: name, State: s.State, Cause: s.Cause, Request: s.Request, Since: s.Since.UTC().Truncate(time.Second)}
	if err := errors.Join(s.KeyErr, s.Err, s.StoreErr); err != nil {
		c.Problem = err.Error()
	}
	if s.Certificate == nil {
		return c
	}
	known := slices.Clone(cas)
	if pair != nil {
		for _, der := range pair.Certificate[1:] {
			if intermediate, err := x509.ParseCertificate(der); err == nil {
				known = append(known, intermediate)
			}
		}
	}
	c.NotAfter, c.RotateAt = s.Certificate.NotAfter.UTC(), s.RotateAt.UTC().Truncate(time.Second)
	c.Issuer, c.IssuerKeys = s.Certificate.Issuer.String(), issuerKeys(s.Certificate, known)
	return c
}
