package deliver

import (
	"bytes"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/certrotor/certrotor/internal/chance"
	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/names"
	"github.com/certrotor/certrotor/jitter"
)

// A Hook tells a program of a new certificate.
type Hook struct {
	Name string
	// Detail is never shown. A hook with another one has not run yet.
	Detail string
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

// runHooks retries from the first hook that failed, because a later one may build on it.
func (d *Delivery) runHooks(ctx context.Context, pair *tls.Certificate, superseded <-chan struct{}) error {
	hooks, facts := d.config.Hooks, d.facts(pair)
	work := fmt.Appendf(nil, "%q", facts)
	for _, hook := range hooks {
		work = fmt.Appendf(work, " %q %q", hook.Name, hook.Detail)
	}
	mark := fmt.Appendf(nil, "%x", sha256.Sum256(work))
	if done, _ := os.ReadFile(d.config.Marker); len(hooks) == 0 || bytes.Equal(done, mark) {
		return nil
	}
	for try := 1; ; try++ {
		var failed error
		for i, hook := range hooks {
			if err := d.runHook(ctx, hook, facts); err != nil && failed == nil {
				hooks, failed = hooks[i:], fmt.Errorf("the hook %q: %w", hook.Name, err)
			}
		}
		if failed == nil && d.config.Marker != "" {
			// Without the marker, the hooks run once more at the next start.
			_ = disk.Writer{Volatile: true}.WriteFile(d.config.Marker, mark, 0o600)
		}
		if failed == nil || ctx.Err() != nil {
			return failed
		}
		if try > d.config.Retries {
			d.config.Logger.Error("giving the hooks up until the next certificate or start")
			return failed
		}
		select {
		case <-time.After(jitter.APIBackoff().Delay(try, chance.Fraction())):
		case <-superseded:
			return failed
		case <-ctx.Done():
			return failed
		}
	}
}

func (d *Delivery) runHook(ctx context.Context, hook Hook, facts []string) error {
	tryCtx, cancel := context.WithTimeoutCause(ctx, d.config.Timeout, fmt.Errorf("it did not finish in %v", d.config.Timeout))
	defer cancel()
	err, log := hook.Run(tryCtx, facts), d.config.Logger.With("hook", hook.Name)
	switch {
	case errors.Is(err, errNotRunning):
		log.Info("no process to signal", "why", err)
		return nil
	case err == nil:
		log.Info("ran the hook")
	case ctx.Err() == nil:
		log.Warn("the hook failed", "error", err)
	}
	return err
}

func (d *Delivery) facts(pair *tls.Certificate) []string {
	certFile, keyFile := d.config.CertFile, d.config.KeyFile
	if d.config.Dir != "" {
		certFile, keyFile = d.in(certName), d.in(keyName)
	}
	// An environment cannot hold the NUL that a certificate's names can.
	text := strings.NewReplacer("\x00", "?").Replace
	return []string{
		"CERT_NAME=" + d.config.Name, "CERT_FILE=" + certFile, "CERT_KEY_FILE=" + keyFile,
		"CERT_SUBJECT=" + text(pair.Leaf.Subject.String()), "CERT_NAMES=" + text(strings.Join(names.Of(pair.Leaf).Alternative(), ",")),
		"CERT_SERIAL=" + pair.Leaf.SerialNumber.Text(16), fmt.Sprintf("CERT_SHA256=%x", sha256.Sum256(pair.Leaf.Raw)),
		"CERT_NOT_AFTER=" + pair.Leaf.NotAfter.UTC().Format(time.RFC3339),
	}
}
