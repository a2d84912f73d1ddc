package trust

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/rest"

	"github.com/certrotor/certrotor/reload"
	"github.com/certrotor/certrotor/trust/internal/cabundle"
)

// WebhookConfig describes a [Webhook].
type WebhookConfig struct {
	// Dir holds tls.crt, tls.key and ca.crt, as a mounted Secret does.
	Dir string
	// Targets are the objects whose caBundle vouches for this server.
	Targets []Target
	// Overlap, Cluster and Logger are as in [Config].
	Overlap *time.Duration
	Cluster func() (*rest.Config, error)
	Logger  *slog.Logger
}

// A Webhook has the certificate for a server that the API server calls, and
// keeps that server's caBundle right. It is safe for concurrent use.
//
// It serves a certificate from a new CA only once every target holds that CA,
// or the old certificate is about to expire or has lost a target's trust. The
// first certificate is served at once: use [Webhook.Ready] in a readiness probe.
type Webhook struct {
	keys   *reload.KeyPair
	syncer *Syncer
	log    *slog.Logger
	served atomic.Pointer[tls.Certificate]
}

// NewWebhook checks config and reads the key pair. It opens no connection.
func NewWebhook(config WebhookConfig) (*Webhook, error) {
	switch {
	case config.Dir == "":
		return nil, errors.New("trust: Dir is required")
	case len(config.Targets) == 0:
		return nil, errors.New("trust: at least one target is required")
	}
	syncer, err := New(Config{
		Sources: []Source{Source("file:" + filepath.Join(config.Dir, "ca.crt"))}, Targets: config.Targets,
		Overlap: config.Overlap, Cluster: config.Cluster, Logger: config.Logger,
	})
	if err != nil {
		return nil, err
	}
	for _, out := range syncer.targets {
		if _, ok := out.target.(*cabundle.Target); !ok {
			return nil, fmt.Errorf("target %s: it has no caBundle; give it to a Syncer", out.snapshot().Name)
		}
	}
	keys, err := reload.NewKeyPair(reload.KeyPairConfig{
		CertFile: filepath.Join(config.Dir, "tls.crt"), KeyFile: filepath.Join(config.Dir, "tls.key"), Logger: config.Logger,
	})
	if err != nil {
		return nil, err
	}
	w := &Webhook{keys: keys, syncer: syncer, log: cmp.Or(config.Logger, slog.Default())}
	w.served.Store(keys.Current())
	return w, nil
}

// Run follows the files and keeps the targets right until ctx ends, and then returns nil.
func (w *Webhook) Run(ctx context.Context) error {
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return w.syncer.Run(ctx) })
	group.Go(func() error { return w.keys.Run(ctx) })
	group.Go(func() error { w.handOver(ctx); return nil })
	return group.Wait()
}

// GetCertificate is for [tls.Config.GetCertificate] and [reload.ServerConfig].
func (w *Webhook) GetCertificate(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	if pair := w.served.Load(); pair != nil {
		return pair, nil
	}
	return w.keys.GetCertificate(nil)
}

// Ready returns nil if every target, when last read, trusted the certificate
// that is served, and else the reason.
func (w *Webhook) Ready() error {
	pair, err := w.GetCertificate(nil)
	if err != nil {
		return err
	}
	for _, out := range w.syncer.targets {
		if !out.trusts(pair) {
			status := out.snapshot()
			return errors.Join(fmt.Errorf("%s does not trust the certificate", status.Name), status.Err, w.syncer.Ready())
		}
	}
	return nil
}

// Status returns a snapshot of ca.crt and the targets.
func (w *Webhook) Status() Status { return w.syncer.Status() }

// KeyPairStatus returns a snapshot of tls.crt and tls.key, whose pair may still be waiting to be served.
func (w *Webhook) KeyPairStatus() reload.Status { return w.keys.Status() }
