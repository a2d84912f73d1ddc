package certificate

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/jitter"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/store"
)

// csrPatience is how long client-go waits for an answer.
const csrPatience = 15 * time.Minute

// An adapter calls the program's functions only after Start, when all that they use is in place.
type adapter struct {
	config Config
	native manager.Config
	store  *programStore
	keys   generator
	server server

	ctx  context.Context
	stop context.CancelFunc
	// mu keeps Start from running a manager beside that of RotateCerts.
	mu      sync.Mutex
	started bool
	running latest.Value[manager.Manager]
	// current has been in the store, where callers go on to read it. failed is sent at each failure.
	current latest.Value[tls.Certificate]
	failed  latest.Signal
}

// NewManager checks config and loads the store. It starts nothing.
func NewManager(config *Config) (Manager, error) {
	name := cmp.Or(config.Name, config.SignerName, "certificate")
	ctx := cmp.Or(ptr.Deref(config.Ctx, nil), context.Background())
	a := &adapter{config: *config, keys: generator{generate: config.GenerateKey}}
	a.native = manager.Config{
		// Approvers and scripts know client-go's requests by this prefix.
		Spec: csr.Spec{SignerName: config.SignerName, Lifetime: ptr.Deref(config.RequestedCertificateLifetime, 0), NamePrefix: "csr-"},
		Keys: &a.keys, ClientFor: a.connect, Clock: &a.server, Logger: slog.New(klogHandler{klog.LoggerWithName(klog.FromContext(ctx), name)}),
		// A program gets its certificate as soon after a mended approver as it does with client-go.
		RefusalBackoff: jitter.Backoff{Min: 2 * time.Second, Max: 30 * time.Second}, Lenient: true,
	}
	if err := a.load(); err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	a.ctx, a.stop = context.WithCancel(ctx)
	return a, nil
}

func (a *adapter) load() (err error) {
	c := a.config
	if c.Usages != nil && c.GetUsages != nil {
		return errors.New("set Usages or GetUsages, not both")
	}
	if a.store, err = openStore(c.CertificateStore); err != nil {
		return err
	}
	a.current.Store(a.store.pair())
	if len(c.BootstrapCertificatePEM) > 0 && len(c.BootstrapKeyPEM) > 0 {
		a.native.Bootstrap, err = pemfile.ParsePair(nil, c.BootstrapCertificatePEM, c.BootstrapKeyPEM)
		switch {
		case a.Current() != nil:
			return nil
		case err != nil:
			return fmt.Errorf("the bootstrap pair: %w", err)
		}
		// A kubeconfig may name the store's file.
		if err := a.store.update(store.Entry{Pair: a.native.Bootstrap}, c.BootstrapCertificatePEM, c.BootstrapKeyPEM); err != nil {
			a.native.Logger.Error("cannot store the bootstrap pair", "error", err)
		}
		a.current.Store(a.native.Bootstrap)
	}
	// A mistake that leaves the program without any certificate is better known at once.
	if spec := a.native.Spec; c.ClientsetFn != nil && a.Current() == nil {
		if spec.Usages = c.Usages; c.GetUsages != nil {
			spec.Usages = []certv1.KeyUsage{certv1.UsageAny} // That function may not be called yet.
		}
		return spec.Validate()
	}
	return nil
}

func (a *adapter) Current() *tls.Certificate {
	if pair := a.current.Load(); pair != nil && time.Now().Before(pair.Leaf.NotAfter) {
		return pair
	}
	return nil
}

func (a *adapter) ServerHealthy() bool { return a.server.healthy.Load() }
func (a *adapter) Stop()               { a.stop() }

func (a *adapter) Start() {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.config.ClientsetFn != nil && !a.started {
		a.started = true
		go a.run(a.ctx, false)
	}
}

// RotateCerts makes one try for a new certificate, and reports whether that is stored. Programs' tests call it, mostly without Start.
func (a *adapter) RotateCerts() (bool, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.config.ClientsetFn == nil {
		return false, errors.New("there is no ClientsetFn")
	}
	var running sync.WaitGroup
	defer running.Wait()
	ctx, cancel := context.WithTimeout(a.ctx, csrPatience)
	defer cancel()
	rotated, failed := a.current.Changed(), a.failed.Changed()
	if !a.started {
		_ = a.store.SavePending(nil) // An earlier try's refusal is not this one's answer.
		running.Go(func() { a.run(ctx, true) })
	} else {
		running.Go(func() {
			if m, err := a.running.Wait(ctx); err == nil {
				m.Renew()
			}
		})
	}
	select {
	case <-rotated:
		return true, nil
	case <-failed:
	case <-ctx.Done():
	}
	return false, nil
}

// run rotates until ctx ends. With force, it starts with a request in any case.
func (a *adapter) run(ctx context.Context, force bool) {
	var m *manager.Manager
	var template *csr.Template
	loop := retry.Loop{Log: func(err error) { a.native.Logger.Error("cannot start to rotate; will try again", "error", err) }}
	if ctx.Err() != nil || loop.Do(ctx, func() (err error) {
		// The first template tells what a stored certificate was for.
		for template = a.template(); template == nil && !force && wallclock.Sleep(ctx, time.Second); {
			template = a.template()
		}
		if m, err = a.newManager(template); err != nil {
			a.countFailure()
		}
		return err
	}) != nil {
		return
	}
	if !force {
		a.running.Store(m)
	} else if m.Renew(); template == nil {
		a.countFailure()
	}
	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() { a.observe(ctx, m) })
	running.Go(func() { a.followTemplate(ctx, m) })
	running.Go(func() { a.limitWaits(ctx, m) })
	_ = m.Run(ctx) // It fails only when it is run twice.
}

func (a *adapter) newManager(template *csr.Template) (*manager.Manager, error) {
	config := a.native
	config.Store, config.Template, config.Spec.Usages = a.store, template, a.config.Usages
	if a.config.GetUsages != nil {
		key, err := a.keys.peek()
		if err != nil {
			return nil, err
		}
		config.Spec.Usages = a.config.GetUsages(key)
	}
	config.Spec.ExactUsages = len(config.Spec.Usages) > 0
	if template != nil {
		a.store.wanted = template.Names()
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
	template := &csr.Template{
		Subject: t.Subject, RawSubject: t.RawSubject, DNSNames: t.DNSNames, IPAddresses: t.IPAddresses,
		URIs: t.URIs, EmailAddresses: t.EmailAddresses, ExtraExtensions: t.ExtraExtensions, Verbatim: true,
	}
	if len(template.Names()) == 0 {
		template.RawSubject = []byte{0x30, 0} // The empty name, which client-go asks for.
	}
	return template
}

func (a *adapter) followTemplate(ctx context.Context, m *manager.Manager) {
	var fault retry.Fault
	for a.config.GetTemplate != nil && wallclock.Sleep(ctx, time.Second) {
		template := a.template()
		if template == nil {
			m.ClearTemplate(errors.New("the program has none"))
		} else if err := m.SetTemplate(*template); fault.IsNew(err) {
			a.native.Logger.Error("cannot ask for the program's template", "error", err)
			a.countFailure()
		}
	}
}

// limitWaits counts a failure whenever client-go would give a CSR up. An approver may have missed it, so another
// is filed, unless the present certificate outlasts the day after which the cluster deletes the first.
func (a *adapter) limitWaits(ctx context.Context, m *manager.Manager) {
	var request string
	var since time.Time
	for wallclock.Sleep(ctx, time.Minute) {
		status := m.Status()
		if status.Request != request || status.Request == "" {
			request, since = status.Request, time.Now()
		} else if time.Since(since) >= csrPatience {
			since = time.Now()
			a.native.Logger.Error("the CSR has no answer", "request", request)
			a.countFailure()
			if pair := a.Current(); pair == nil || time.Until(pair.Leaf.NotAfter) < 48*time.Hour {
				m.Supersede()
			}
		}
	}
}

// connect passes on the current certificate whatever its subject, since the program may have no other credential.
func (a *adapter) connect(*tls.Certificate) (csr.Client, error) {
	clientset, err := a.config.ClientsetFn(a.Current())
	if err != nil {
		return nil, err
	}
	return &client{next: clientset.CertificatesV1().CertificateSigningRequests(), server: &a.server}, nil
}

// observe publishes each certificate that the store has taken, and calls the metric hooks, until ctx ends.
func (a *adapter) observe(ctx context.Context, m *manager.Manager) {
	var counted map[manager.Cause]int
	for range latest.Changes(ctx, m.StatusChanged, a.store.saved.Changed) {
		status, old, stored := m.Status(), a.current.Load(), a.store.pair()
		if len(status.Rotations) > 0 && stored != nil && !sameLeaf(stored, old) && stored.Leaf.Equal(status.Certificate) {
			if old != nil && a.config.CertificateRotation != nil {
				a.config.CertificateRotation.Observe(time.Since(old.Leaf.NotBefore).Seconds())
			}
			a.server.healthy.Store(true)
			a.current.Store(stored)
		}
		delete(status.Failures, manager.DamagedStore)
		for cause, count := range status.Failures {
			for range count - counted[cause] {
				a.countFailure()
			}
		}
		counted = status.Failures
	}
}

func (a *adapter) countFailure() {
	if a.config.CertificateRenewFailure != nil {
		a.config.CertificateRenewFailure.Inc()
	}
	a.failed.Send()
}

// A klogHandler logs as client-go does: progress at verbosity 2, and failures always.
// logr's own handler passes records on whole, and plain klog then drops the logger's name.
type klogHandler struct{ logger klog.Logger }

func (h klogHandler) Enabled(_ context.Context, level slog.Level) bool {
	return level >= slog.LevelWarn || h.logger.V(2).Enabled()
}

func (h klogHandler) Handle(_ context.Context, record slog.Record) error {
	const slogFrames = 3
	logger := h.logger.WithCallDepth(slogFrames)
	var cause error
	for attr := range record.Attrs {
		if err, isError := attr.Value.Any().(error); isError && record.Level >= slog.LevelWarn {
			cause = err
		} else {
			logger = logger.WithValues(attr.Key, attr.Value.Any())
		}
	}
	if record.Level >= slog.LevelWarn {
		logger.Error(cause, record.Message)
	} else {
		logger.V(2).Info(record.Message)
	}
	return nil
}

func (h klogHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	for _, attr := range attrs {
		h.logger = h.logger.WithValues(attr.Key, attr.Value.Any())
	}
	return h
}

func (h klogHandler) WithGroup(name string) slog.Handler { return klogHandler{h.logger.WithName(name)} }
