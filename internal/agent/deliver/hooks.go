package deliver

import (
	"context"
	"crypto/sha256"
	"crypto/tls"
	"errors"
	"fmt"
	"os"
	"slices"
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

// errNotRunning is no failure: a program that starts later reads the new files.
var errNotRunning = errors.New("the program is not running")

func (d *Delivery) keepHooked(ctx context.Context) {
	for ctx.Err() == nil {
		changed := d.written.Changed()
		if pair := d.written.Load(); pair != nil {
			d.setHooked(hookResult{pair: pair, err: d.runHooks(ctx, pair, changed)})
		}
		select {
		case <-ctx.Done():
		case <-changed:
		}
	}
}

func (d *Delivery) setHooked(result hookResult) {
	d.hooked.Store(&result)
	d.changed.Send()
}

// runHooks stops at a hook that fails, because a later one may build on it.
// It leaves out those that the marker records as done for this pair.
func (d *Delivery) runHooks(ctx context.Context, pair *tls.Certificate, superseded <-chan struct{}) error {
	hooks, facts := d.config.Hooks, d.facts(pair)
	marks := progressMarks(hooks, facts, pair.Certificate[1:])
	done, _ := os.ReadFile(d.config.Marker)
	for i := slices.Index(marks, string(done)) + 1; i < len(hooks); i++ {
		if err := d.retryHook(ctx, hooks[i], pair, facts, superseded); err != nil {
			return err
		}
		if d.config.Marker != "" {
			// Without the marker, the hook runs once more at the next start.
			_ = disk.Writer{Volatile: true}.WriteFile(d.config.Marker, []byte(marks[i]), 0o600)
		}
	}
	return nil
}

// progressMarks returns, for each hook, a hash of the facts, the intermediates and all hooks up to that one.
func progressMarks(hooks []Hook, facts []string, intermediates [][]byte) (marks []string) {
	work := append(fmt.Appendf(nil, "%q", facts), slices.Concat(intermediates...)...)
	for _, hook := range hooks {
		work = fmt.Appendf(work, " %q %q", hook.Name, hook.Detail)
		marks = append(marks, fmt.Sprintf("%x", sha256.Sum256(work)))
	}
	return marks
}

func (d *Delivery) retryHook(ctx context.Context, hook Hook, pair *tls.Certificate, facts []string, superseded <-chan struct{}) error {
	var backoff retry.Counter
	for {
		err := d.runHook(ctx, hook, facts)
		if err == nil || ctx.Err() != nil {
			return err
		}
		if backoff.Failures() == d.config.Retries {
			d.config.Logger.Error("giving the hooks up until the next certificate or start")
			return err
		}
		d.setHooked(hookResult{pair, err, true})
		select {
		case <-time.After(backoff.Fail()):
		case <-superseded:
			return err
		case <-ctx.Done():
			return err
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
		return nil
	case ctx.Err() == nil:
		log.Warn("the hook failed", "error", err)
	}
	return fmt.Errorf("the hook %q: %w", hook.Name, err)
}
