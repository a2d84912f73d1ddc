package fleet

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/certrotor/certrotor/health"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/internal/truststatus"
	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/node"
)

// MemberConfig is an agent's side of the fleet. Node, Dir and Logger are required.
type MemberConfig struct {
	Node *node.Node
	// Dir keeps the latest order.
	Dir string
	// Report makes the Member write reports. It obeys orders in any case.
	Report bool
	// CAs, if set, has the bundle that the node is to follow.
	CAs CASource
	// OnCAs, if set, gets each bundle before the node does.
	OnCAs func(bundle []byte)
	// Others, if set, returns the host's further certificates by name, and OthersChanged tells of a change.
	Others        func() map[string]*manager.Manager
	OthersChanged func() <-chan struct{}
	// Conditions, if set, returns those of the whole agent, each with the entry or certificate in its message.
	// OthersChanged also tells when they may have changed.
	Conditions func() health.Conditions
	Logger     *slog.Logger
}

// A CASource is a trust.Syncer that someone else runs.
type CASource interface {
	Bundle() []byte
	Changed() <-chan struct{}
	Status() truststatus.Status
}

// A Member gives a node its CAs, carries out its orders, and writes its reports.
type Member struct {
	MemberConfig
	// atStart has the serial numbers from before the node could learn of an order.
	atStart        map[string]string
	progress       latest.Value[progress]
	caFaultChanged latest.Wakeup
}

// NewMember must be called before the node runs.
func NewMember(config MemberConfig) *Member {
	m := &Member{MemberConfig: config, caFaultChanged: latest.NewWakeup()}
	m.atStart = m.serials()
	m.progress.Store(m.loadProgress())
	return m
}

// Run works until ctx ends.
func (m *Member) Run(ctx context.Context) error {
	group, ctx := errgroup.WithContext(ctx)
	if m.CAs != nil {
		group.Go(func() error { return m.offerCAs(ctx) })
		group.Go(func() error { return m.pollCAErr(ctx) })
	}
	if m.Report {
		group.Go(func() error { return m.keepReport(ctx) })
	}
	m.obeyOrders(ctx)
	return group.Wait()
}

func (m *Member) offerCAs(ctx context.Context) error {
	for ctx.Err() == nil {
		changed := m.CAs.Changed()
		if bundle := m.CAs.Bundle(); bundle != nil {
			if m.OnCAs != nil {
				m.OnCAs(bundle)
			}
			if err := m.Node.SetCAs(bundle); err != nil {
				return err
			}
		}
		select {
		case <-ctx.Done():
		case <-changed:
		}
	}
	return nil
}

// pollCAErr stands in for a channel, which a source's faults do not have.
func (m *Member) pollCAErr(ctx context.Context) error {
	var fault retry.Fault
	for ctx.Err() == nil {
		wallclock.Sleep(ctx, 2*time.Second)
		fault.Set(m.CAErr(), m.caFaultChanged.Send)
	}
	return nil
}

// CAErr says why the node does not follow its sources of CAs.
func (m *Member) CAErr() error {
	if m.CAs == nil {
		return nil
	}
	problems := []error{m.Node.Status().CAErr}
	for _, source := range m.CAs.Status().Sources {
		if source.Err != nil {
			problems = append(problems, fmt.Errorf("the CAs from %s: %w", source.Name, source.Err))
		}
	}
	return errors.Join(problems...)
}

// Unfinished returns what a run that is about to end should wait for.
func (m *Member) Unfinished() error {
	var offered pemfile.Contents
	if m.CAs != nil {
		offered, _ = pemfile.ParseBundle(m.CAs.Bundle())
	}
	object, taken, trusted := m.Node.Object(), m.progress.Load(), m.trusted()
	switch {
	case m.CAErr() != nil:
		return m.CAErr()
	case m.CAs != nil && !slices.EqualFunc(offered.Certificates, trusted[:min(len(trusted), len(offered.Certificates))], (*x509.Certificate).Equal):
		return errors.New("the CA bundle has not been adopted")
	case object == nil:
	case taken.isBehind(object) || len(taken.remaining(m.serials())) > 0:
		return errors.New("an order to renew has not been carried out")
	case m.Report && object.Annotations[ReportAnnotation] != m.report().encode():
		return errors.New("the report has not been written")
	}
	return nil
}

func (m *Member) managers() map[string]*manager.Manager {
	all := map[string]*manager.Manager{}
	if client := m.Node.Client(); client != nil {
		all[Client] = client
	}
	if serving := m.Node.Serving(); serving != nil {
		all[Serving] = serving
	}
	return all
}

// statusChanged never fires for a certificate that is not kept.
func statusChanged(m *manager.Manager) <-chan struct{} {
	if m == nil {
		return nil
	}
	return m.StatusChanged()
}

func (m *Member) trusted() CAs {
	contents, _ := pemfile.ParseBundle(m.Node.CAs())
	return contents.Certificates
}
