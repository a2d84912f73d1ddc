// Package certificate has the API of k8s.io/client-go/util/certificate, over
// certrotor's manager. A program switches by changing that import.
//
// It then resumes its request after a restart, recovers from damaged files and
// bad answers, and keeps a certificate's deadline through restarts.
package certificate

import (
	"cmp"
	"context"
	"crypto"
	"crypto/rsa"
	"crypto/tls"
	"crypto/x509"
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
	"k8s.io/client-go/kubernetes"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/manager"
)

// A Manager keeps one certificate valid.
type Manager interface {
	// Start begins to rotate, in the background.
	Start()
	// Stop ends that for good, and does not wait.
	Stop()
	// Current returns the certificate, or nil if there is none or it has expired.
	Current() *tls.Certificate
	// ServerHealthy reports whether the API server answered the latest call.
	ServerHealthy() bool
}

// Config describes one certificate.
type Config struct {
	// ClientsetFn is called before each try, and never twice at once. Without it nothing is requested.
	ClientsetFn ClientsetFunc
	// Template gives the subject, the other names and ExtraExtensions.
	Template *x509.CertificateRequest
	// GetTemplate, in place of Template, is called each second after Start. Nothing is requested while it returns nil.
	GetTemplate func() *x509.CertificateRequest
	SignerName  string
	// RequestedCertificateLifetime is at least ten minutes. Nil leaves it to the signer.
	RequestedCertificateLifetime *time.Duration
	// Usages are asked for exactly. Set either them or GetUsages, which is called once, with a key of the kind in use.
	Usages    []certv1.KeyUsage
	GetUsages func(privateKey any) []certv1.KeyUsage
	// CertificateStore keeps the pair. One from [NewFileStore] also keeps a pending request.
	CertificateStore Store
	// The bootstrap pair goes into an empty store, and is replaced at the first chance, also after a restart.
	BootstrapCertificatePEM []byte
	BootstrapKeyPEM         []byte `datapolicy:"security-key"`
	// CertificateRotation gets the age in seconds of each certificate that is replaced.
	CertificateRotation Histogram
	// CertificateRenewFailure counts each failed try.
	CertificateRenewFailure Counter
	// GenerateKey returns an RSA key of at least 2048 bits, or an ECDSA key of at least 256. The default makes P-256 keys.
	GenerateKey func() (crypto.Signer, error)
	// Name is the logger's name, and starts errors. The default is SignerName.
	Name string
	// Ctx, if set, has the logger, and its end is like Stop.
	Ctx *context.Context
}

// A ClientsetFunc gets the current certificate, or nil if there is no valid one.
type ClientsetFunc func(current *tls.Certificate) (kubernetes.Interface, error)

// A Store keeps a certificate and its key.
type Store interface {
	// Current returns a [*NoCertKeyError] if there is no pair.
	Current() (*tls.Certificate, error)
	// Update replaces the pair with this one, in PEM.
	Update(cert, key []byte) (*tls.Certificate, error)
}

// A NoCertKeyError says that a Store is empty.
type NoCertKeyError string

func (e *NoCertKeyError) Error() string { return string(*e) }

// A Histogram is a metric of many values.
type Histogram interface{ Observe(float64) }

// A Counter is a metric that only rises.
type Counter interface{ Inc() }

// A Gauge is a metric of one value.
type Gauge interface{ Set(float64) }

// The usages of a kubelet's two certificates, for [Config.GetUsages].
var (
	DefaultKubeletServingGetUsages = func(privateKey any) []certv1.KeyUsage { return usagesFor(privateKey, certv1.UsageServerAuth) }
	DefaultKubeletClientGetUsages  = func(privateKey any) []certv1.KeyUsage { return usagesFor(privateKey, certv1.UsageClientAuth) }
)

func usagesFor(privateKey any, purpose certv1.KeyUsage) []certv1.KeyUsage {
	if _, isRSA := privateKey.(*rsa.PrivateKey); isRSA {
		return []certv1.KeyUsage{certv1.UsageDigitalSignature, certv1.UsageKeyEncipherment, purpose}
	}
	return []certv1.KeyUsage{certv1.UsageDigitalSignature, purpose}
}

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
