package deliver

import (
	"bytes"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/retry"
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
	if done, _ := os.ReadFile(d.config.Marker); bytes.Equal(done, mark) {
		return nil
	}
	var backoff retry.Counter
	for {
		var failed error
		for i, hook := range hooks {
			err := d.runHook(ctx, hook, facts)
			if err != nil && failed == nil {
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
		if backoff.Failures() == d.config.Retries {
			d.config.Logger.Error("giving the hooks up until the next certificate or start")
			return failed
		}
		select {
		case <-time.After(backoff.Fail()):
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
