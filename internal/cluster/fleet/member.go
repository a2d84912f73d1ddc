package fleet

import (
	"context"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/certrotor/certrotor/health"
	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/node"
	"github.com/certrotor/certrotor/store"
	"github.com/certrotor/certrotor/trust"
)

// MemberConfig is an agent's side of the fleet. Node, Dir and Logger are required.
type MemberConfig struct {
	Node *node.Node
	// Dir keeps the latest renew request.
	Dir string
	// Report makes the Member write reports. It obeys renew requests in any case.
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
	// Adopted is set on an adopted host. It returns the control plane's certificate that is due first, if there is one.
	Adopted func() *Certificate
	Logger  *slog.Logger
}

// A CASource is a trust.Syncer that someone else runs.
type CASource interface {
	Bundle() []byte
	Changed() <-chan struct{}
	Status() trust.Status
}

// A Member gives a node its CAs, carries out its renew requests, and writes its reports.
type Member struct {
	MemberConfig
	// atStart has the serial numbers from before the node could learn of a renew request.
	atStart  map[string]string
	progress latest.Value[progress]
	polled   latest.Value[polled]
	changed  latest.Signal
	// caFaults has the last fault that was not passing, by source.
	caMu     sync.Mutex
	caFaults map[string]error
	// reporter is nil without Report.
	reporter *reporter
}

// NewMember must be called before the node runs.
func NewMember(config MemberConfig) *Member {
	m := &Member{MemberConfig: config, caFaults: map[string]error{}}
	m.atStart = m.serials()
	m.progress.Store(m.loadProgress())
	m.polled.Store(&polled{kubeletPEM: m.readKubelet()})
	if config.Report {
		m.reporter = newReporter(m)
	}
	return m
}

// Run works until ctx ends.
func (m *Member) Run(ctx context.Context) error {
	group, ctx := errgroup.WithContext(ctx)
	if m.CAs != nil {
		group.Go(func() error { return m.offerCAs(ctx) })
	}
	if m.Report {
		group.Go(func() error { return m.reporter.run(ctx) })
	}
	if m.Report || m.CAs != nil {
		group.Go(func() error { m.poll(ctx); return nil })
	}
	m.followRenewRequests(ctx)
	return group.Wait()
}

func (m *Member) offerCAs(ctx context.Context) error {
	for range latest.Changes(ctx, m.CAs.Changed) {
		if bundle := m.CAs.Bundle(); bundle != nil {
			if m.OnCAs != nil {
				m.OnCAs(bundle)
			}
			if err := m.Node.SetCAs(bundle); err != nil {
				return err
			}
			m.changed.Send()
		}
	}
	return nil
}

// Changed returns a channel that is closed when [Member.Unfinished] or [Member.CAErr] may next have changed.
func (m *Member) Changed() <-chan struct{} { return m.changed.Changed() }

// polled is what no channel announces: the kubelet's file, and the faults of the CAs' sources.
type polled struct{ kubeletPEM, caErr string }

func (m *Member) poll(ctx context.Context) {
	const pollPeriod = 2 * time.Second
	for wallclock.Sleep(ctx, pollPeriod) {
		if now := (polled{m.readKubelet(), fmt.Sprint(m.CAErr())}); now != *m.polled.Load() {
			m.polled.Store(&now)
			m.changed.Send()
		}
	}
}

// kubelets names the certificate that the agent leaves to the kubelet, if there is one.
func (m *Member) kubelets() (name, prefix string) {
	switch {
	case m.Node.Serving() == nil:
		return Serving, node.ServingPrefix
	case m.Node.Client() == nil:
		return Client, node.ClientPrefix
	}
	return "", ""
}

// readKubelet returns that certificate's chain without its key, or nothing.
func (m *Member) readKubelet() (chainPEM string) {
	if _, prefix := m.kubelets(); m.Report && prefix != "" {
		data, _ := pemfile.ReadFile(store.Config{Dir: m.Dir, Prefix: prefix}.CurrentPath())
		contents, _ := pemfile.ParseBundle(data)
		chainPEM = string(pemfile.EncodeBundle(contents.Certificates))
	}
	return chainPEM
}

// CAErr says why the node does not follow its sources of CAs.
func (m *Member) CAErr() error {
	if m.CAs == nil {
		return nil
	}
	problems := []error{m.Node.Status().CAErr}
	for _, source := range m.CAs.Status().Sources {
		if source.Err != nil {
			problems = append(problems, sourceError(source))
		}
	}
	return errors.Join(problems...)
}

// LastingCAErr is [Member.CAErr] as it was before any passing error.
func (m *Member) LastingCAErr() error {
	if m.CAs == nil {
		return nil
	}
	adoptionErr, sources := m.Node.Status().CAErr, m.CAs.Status().Sources
	m.caMu.Lock()
	defer m.caMu.Unlock()
	if !retry.IsPassing(adoptionErr) {
		m.caFaults[""] = adoptionErr
	}
	faults := []error{m.caFaults[""]}
	for _, source := range sources {
		switch unread := source.Failures == 0 && source.GoodAt.IsZero(); {
		case source.Err == nil:
			delete(m.caFaults, source.Name)
		// A source has the credentials that write the report, so a 401 has passed by the time that one can be written.
		case !unread && !retry.IsPassing(source.Err) && !apierrors.IsUnauthorized(source.Err):
			m.caFaults[source.Name] = sourceError(source)
		}
		faults = append(faults, m.caFaults[source.Name])
	}
	return errors.Join(faults...)
}

func sourceError(source trust.EndpointStatus) error {
	return fmt.Errorf("the CAs from %s: %w", source.Name, source.Err)
}

// Unfinished returns what a run that is about to end should wait for. It does not call Conditions, which may call it.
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
		return errors.New("a renew request has not been carried out")
	case m.Report && !m.reporter.isCurrent(object.Annotations[ReportAnnotation]):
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

// servingFirst is how long the client certificate waits for the serving one. One from
// a new CA makes the node replace its serving certificate, and so must come second.
const servingFirst = 10 * time.Second

// progress is the latest renew request, as the serial numbers that it retires. A new
// certificate ends its part in the renew request, whoever signed it, so no renew request can loop.
type progress struct {
	Version int               `json:"v"`
	ID      string            `json:"id"`
	Retire  map[string]string `json:"retire,omitempty"`
}

func (p *progress) isBehind(object *corev1.Node) bool {
	id := parseRenewRequest(object.Annotations[RenewAnnotation]).ID
	return id != "" && id != p.ID
}

func (p *progress) remaining(serials map[string]string) map[string]bool {
	names := map[string]bool{}
	for name, serial := range p.Retire {
		if serials[name] == serial {
			names[name] = true
		}
	}
	return names
}

func (m *Member) serials() map[string]string {
	all := map[string]string{}
	for name, each := range m.managers() {
		cert := each.Status().Certificate
		if current := each.Current(); current != nil {
			cert = current.Leaf // It changes before the status does, and it is the one that Renew replaces.
		}
		if cert != nil {
			all[name] = cert.SerialNumber.Text(16)
		}
	}
	return all
}

func (m *Member) progressPath() string { return filepath.Join(m.Dir, ".fleet-order.json") }

func (m *Member) loadProgress() *progress {
	var p progress
	data, _ := os.ReadFile(m.progressPath())
	if err := json.Unmarshal(data, &p); err != nil {
		return new(progress)
	}
	return &p
}

func (m *Member) followRenewRequests(ctx context.Context) {
	var (
		held       = m.atStart
		asked      = map[string]bool{}
		clientTurn <-chan time.Time
	)
	for ctx.Err() == nil {
		objectChanged, clientChanged, servingChanged := m.Node.ObjectChanged(), statusChanged(m.Node.Client()), statusChanged(m.Node.Serving())
		nodeChanged := m.Node.StatusChanged()
		if object := m.Node.Object(); object != nil {
			if m.progress.Load().isBehind(object) {
				m.accept(parseRenewRequest(object.Annotations[RenewAnnotation]), held)
				clear(asked)
			}
			held = m.serials()
		}
		remaining := m.progress.Load().remaining(m.serials())
		if remaining[Serving] && !asked[Serving] {
			asked[Serving], clientTurn = true, time.After(servingFirst)
			m.Node.Serving().Renew()
		}
		if remaining[Client] && !asked[Client] && (!remaining[Serving] || clientTurn == nil) {
			asked[Client] = true
			m.Node.Client().Renew()
		}
		m.changed.Send()
		select {
		case <-ctx.Done():
		case <-nodeChanged:
		case <-objectChanged:
		case <-clientChanged:
		case <-servingChanged:
		case <-clientTurn:
			clientTurn = nil
		}
	}
}

// accept spares a certificate that is newer than held, the node's last sight of its Node.
func (m *Member) accept(o renewRequest, held map[string]string) {
	p, cas := &progress{Version: version, ID: o.ID, Retire: map[string]string{}}, m.trusted()
	for name, each := range m.managers() {
		if held[name] != "" && !(Certificate{IssuerKeys: issuerKeysOf(each.Status().Certificate, each.Current(), cas)}).issuedBy(o.UnlessIssuedBy) {
			p.Retire[name] = held[name]
		}
	}
	data, _ := json.Marshal(p)
	disk.RemoveLeftovers(m.progressPath())
	if err := (disk.Writer{}).WriteFile(m.progressPath(), data, 0o600); err != nil {
		m.Logger.Warn("a restart will repeat the renewal", "error", err)
	}
	m.Logger.Info("taking a renew request", "id", o.ID, "certificates", len(p.remaining(m.serials())))
	m.progress.Store(p)
}
