package certificate

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	certv1 "k8s.io/api/certificates/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/manager"
)

// An adapter calls the program's functions only after Start, when all that they use is in place.
// Until the usages are known, an idle manager offers the stored certificate.
type adapter struct {
	config Config
	native manager.Config
	keys   generator
	ctx    context.Context
	stop   context.CancelFunc
	start  sync.Once

	manager atomic.Pointer[manager.Manager]
	healthy atomic.Bool
}

// NewManager checks config and loads the store. It starts nothing.
func NewManager(config *Config) (Manager, error) {
	name := cmp.Or(config.Name, config.SignerName)
	a := &adapter{config: *config, keys: generator{generate: config.GenerateKey}}
	ctx := cmp.Or(ptr.Deref(config.Ctx, nil), context.Background())
	a.native = manager.Config{
		// Approvers and scripts know client-go's requests by this prefix.
		Spec: csr.Spec{SignerName: config.SignerName, Lifetime: ptr.Deref(config.RequestedCertificateLifetime, 0), NamePrefix: "csr-"},
		Keys: &a.keys, Logger: slog.New(logr.ToSlogHandler(klog.FromContext(ctx))).With("logger", name),
	}
	if err := a.load(); err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	a.ctx, a.stop = context.WithCancel(ctx)
	return a, nil
}

func (a *adapter) load() (err error) {
	if a.config.Usages != nil && a.config.GetUsages != nil {
		return errors.New("set Usages or GetUsages, not both")
	}
	a.native.Store, a.native.PollInterval = nativeStore(a.config.CertificateStore)
	a.native.Bootstrap, err = a.bootstrapPair()
	if err != nil {
		return err
	}
	idle := a.native
	idle.Spec.Usages = a.config.Usages
	if len(idle.Spec.Usages) == 0 {
		idle.Spec.Usages = []certv1.KeyUsage{certv1.UsageAny}
	}
	m, err := manager.New(idle)
	a.manager.Store(m)
	return err
}

func (a *adapter) Current() *tls.Certificate { return a.manager.Load().Current() }
func (a *adapter) ServerHealthy() bool       { return a.healthy.Load() }
func (a *adapter) Stop()                     { a.stop() }

func (a *adapter) Start() {
	if a.config.ClientsetFn != nil {
		a.start.Do(func() { go a.run() })
	}
}

func (a *adapter) run() {
	var backoff retry.Counter
	for wait := time.Duration(0); wallclock.Sleep(a.ctx, wait); wait = backoff.Fail() {
		template := a.template()
		m, err := a.newManager(template)
		if err == nil {
			a.manager.Store(m)
			go a.followTemplate(m, template)
			go a.config.observe(a.ctx, m, m.Status())
			_ = m.Run(a.ctx) // It fails only when it is run twice.
			return
		}
		a.native.Logger.Error("cannot start to rotate; will try again", "error", err)
		a.config.countFailure()
	}
}

func (a *adapter) newManager(template *csr.Template) (*manager.Manager, error) {
	config := a.native
	config.ClientFor, config.Spec.Usages = a.connect, a.config.Usages
	if a.config.GetUsages != nil {
		key, err := a.keys.peek()
		if err != nil {
			return nil, err
		}
		config.Spec.Usages = a.config.GetUsages(key)
	}
	config.Spec.ExactUsages = len(config.Spec.Usages) > 0
	if own, ok := config.Store.(*ownStore); ok && template != nil {
		own.wanted = template.Names()
	}
	return manager.New(config)
}

func (a *adapter) template() *csr.Template {
	t := a.config.Template
	if a.config.GetTemplate != nil {
		t = a.config.GetTemplate()
	}
	if t == nil {
		return nil
	}
	return &csr.Template{
		Subject: t.Subject, RawSubject: t.RawSubject, DNSNames: t.DNSNames, IPAddresses: t.IPAddresses,
		URIs: t.URIs, EmailAddresses: t.EmailAddresses, ExtraExtensions: t.ExtraExtensions,
	}
}

func (a *adapter) followTemplate(m *manager.Manager, template *csr.Template) {
	for {
		err := errors.New("the program has none")
		if template != nil {
			err = m.SetTemplate(*template)
		}
		if err != nil {
			m.ClearTemplate(err)
		}
		if a.config.GetTemplate == nil || !wallclock.Sleep(a.ctx, time.Second) {
			return
		}
		template = a.template()
	}
}

// connect passes on the current certificate whatever its subject, since the program may have no other credential.
func (a *adapter) connect(*tls.Certificate) (csr.Client, error) {
	clientset, err := a.config.ClientsetFn(a.Current())
	if err != nil {
		return nil, err
	}
	return healthClient{clientset.CertificatesV1().CertificateSigningRequests(), &a.healthy}, nil
}

// A healthClient notes whether the API server answers. A refusal is an answer.
type healthClient struct {
	client  csr.Client
	healthy *atomic.Bool
}

func (c healthClient) note(err error) {
	if !errors.Is(err, context.Canceled) {
		c.healthy.Store(err == nil || apierrors.IsUnauthorized(err) ||
			apierrors.ReasonForError(err) != metav1.StatusReasonUnknown && !apierrors.IsUnexpectedServerError(err))
	}
}

func (c healthClient) Create(ctx context.Context, request *certv1.CertificateSigningRequest, options metav1.CreateOptions,
) (*certv1.CertificateSigningRequest, error) {
	created, err := c.client.Create(ctx, request, options)
	c.note(err)
	return created, err
}

func (c healthClient) List(ctx context.Context, options metav1.ListOptions) (*certv1.CertificateSigningRequestList, error) {
	list, err := c.client.List(ctx, options)
	c.note(err)
	return list, err
}

func (c healthClient) Watch(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
	watcher, err := c.client.Watch(ctx, options)
	c.note(err)
	return watcher, err
}

// observe calls the metric hooks for what happens after the status before, until ctx ends.
func (c Config) observe(ctx context.Context, m *manager.Manager, before manager.Status) {
	for range latest.Changes(ctx, m.StatusChanged) {
		now := m.Status()
		delete(now.Failures, manager.DamagedStore)
		for cause, count := range now.Failures {
			for range count - before.Failures[cause] {
				c.countFailure()
			}
		}
		if c.CertificateRotation != nil && before.Certificate != nil && !maps.Equal(now.Rotations, before.Rotations) {
			c.CertificateRotation.Observe(time.Since(before.Certificate.NotBefore).Seconds())
		}
		before = now
	}
}

func (c Config) countFailure() {
	if c.CertificateRenewFailure != nil {
		c.CertificateRenewFailure.Inc()
	}
}
