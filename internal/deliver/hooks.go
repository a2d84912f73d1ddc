package deliver

import (
	"context"
	"crypto/sha256"
	"crypto/tls"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"time"

	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/names"
	"github.com/certrotor/certrotor/jitter"
)

// A Hook tells a program of a new certificate.
type Hook struct {
	Name string
	// Run gets the facts as environment variables, and returns when ctx ends.
	Run func(ctx context.Context, facts []string) error
}

func (d *Delivery) keepHooked(ctx context.Context) {
	for ctx.Err() == nil {
		changed := d.written.Changed()
		if pair := d.written.Load(); pair != nil {
			d.hooked.Store(&hookResult{pair, d.runHooks(ctx, pair, changed)})
		}
		select {
		case <-ctx.Done():
		case <-changed:
		}
	}
}

func (d *Delivery) runHooks(ctx context.Context, pair *tls.Certificate, superseded <-chan struct{}) error {
	fingerprint := fmt.Sprintf("%x", sha256.Sum256(pair.Leaf.Raw))
	if done, _ := os.ReadFile(d.config.Marker); len(d.config.Hooks) == 0 || string(done) == fingerprint {
		return nil
	}
	var failed error
	for _, hook := range d.config.Hooks {
		failed = errors.Join(failed, d.runHook(ctx, hook, d.facts(pair, fingerprint), superseded))
	}
	if failed == nil && d.config.Marker != "" {
		// Without the marker, the hooks run once more at the next start.
		_ = disk.Writer{Volatile: true}.WriteFile(d.config.Marker, []byte(fingerprint), 0o600)
	}
	return failed
}

func (d *Delivery) runHook(ctx context.Context, hook Hook, facts []string, superseded <-chan struct{}) error {
	log := d.config.Logger.With("hook", hook.Name)
	for try := 1; ; try++ {
		tryCtx, cancel := context.WithTimeoutCause(ctx, d.config.Timeout, fmt.Errorf("it did not finish in %v", d.config.Timeout))
		err := hook.Run(tryCtx, facts)
		cancel()
		switch {
		case errors.Is(err, errNotRunning):
			log.Info("no process to signal", "why", err)
			return nil
		case err == nil:
			log.Info("ran the hook")
			return nil
		case ctx.Err() != nil:
			return err
		case try > d.config.Retries:
			log.Error("giving the hook up until the next certificate or start", "error", err)
			return fmt.Errorf("the hook %q: %w", hook.Name, err)
		}
		log.Warn("the hook failed; will try again", "error", err)
		select {
		case <-time.After(jitter.APIBackoff().Delay(try, rand.Float64())):
		case <-superseded:
			return err
		case <-ctx.Done():
			return err
		}
	}
}

func (d *Delivery) facts(pair *tls.Certificate, fingerprint string) []string {
	certFile, keyFile := d.config.CertFile, d.config.KeyFile
	if d.config.Dir != "" {
		certFile, keyFile = d.in(certName), d.in(keyName)
	}
	// An environment cannot hold the NUL that a certificate's names can.
	text := strings.NewReplacer("\x00", "?").Replace
	return []string{
		"CERT_NAME=" + d.config.Name, "CERT_FILE=" + certFile, "CERT_KEY_FILE=" + keyFile,
		"CERT_SUBJECT=" + text(pair.Leaf.Subject.String()), "CERT_NAMES=" + text(strings.Join(names.Of(pair.Leaf).Alternative(), ",")),
		"CERT_SERIAL=" + pair.Leaf.SerialNumber.Text(16), "CERT_SHA256=" + fingerprint,
		"CERT_NOT_AFTER=" + pair.Leaf.NotAfter.UTC().Format(time.RFC3339),
	}
}
