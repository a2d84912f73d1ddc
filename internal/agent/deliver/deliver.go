// Package deliver hands a certificate to other programs: as separate files, and
// with hooks after each change. It follows the certificate, and never holds it up.
package deliver

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/certrotor/certrotor/health"
	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/keys"
)

// A Source is a manager, or a key pair from files.
type Source interface {
	Current() *tls.Certificate
	Changed() <-chan struct{}
}

// Config describes a delivery.
type Config struct {
	Source Source
	// Name, such as "serving", is one of the hooks' facts.
	Name string
	// CertFile and KeyFile are where the Source keeps the pair, if in files. Without Dir, hooks are pointed there.
	CertFile, KeyFile string
	// Keys decodes a key in CertFile that is not a plain one.
	Keys keys.Provider

	// Dir, if set, gets tls.crt and tls.key with this Mode and, if set, this numeric Group.
	Dir   string
	Mode  fs.FileMode
	Group *int

	Hooks []Hook
	// Timeout limits each try of a hook, and Retries the tries after the first.
	Timeout time.Duration
	Retries int
	// Marker, if set, is a file that keeps hooks from running again after a restart.
	Marker string

	Logger *slog.Logger
}

// A Delivery is safe for concurrent use.
type Delivery struct {
	config Config
	lock   disk.Lock
	// written is the pair in the files.
	written  latest.Value[tls.Certificate]
	writeErr latest.Value[error]
	hooked   latest.Value[hookResult]
	changed  latest.Signal
}

type hookResult struct {
	pair     *tls.Certificate
	err      error
	retrying bool
}

// New checks that Dir can be used, and locks it until Close.
func New(config Config) (*Delivery, error) {
	d := &Delivery{config: config}
	d.lock = disk.NewLock(d.in(lockName))
	if config.Dir == "" {
		return d, nil
	}
	if err := d.prepareDir(); err != nil {
		return nil, err
	}
	d.removeLeftovers()
	return d, nil
}

// Close releases Dir.
func (d *Delivery) Close() { _ = d.lock.Release() }

// Run delivers each certificate until ctx ends, and then returns nil.
func (d *Delivery) Run(ctx context.Context) error {
	var hooks sync.WaitGroup
	if len(d.config.Hooks) > 0 {
		hooks.Go(func() { d.keepHooked(ctx) })
	}
	d.keepWritten(ctx)
	hooks.Wait()
	return nil
}

func (d *Delivery) keepWritten(ctx context.Context) {
	var backoff retry.Counter
	var fault retry.Fault
	for ctx.Err() == nil {
		changed := d.config.Source.Changed()
		// Dir is looked at again and again, in case something empties it.
		wait := wallclock.FilePoll
		if pair := d.config.Source.Current(); pair != nil && (pair != d.written.Load() || d.config.Dir != "") {
			if err := d.write(pair); err != nil {
				if fault.Set(err) {
					d.config.Logger.Error("cannot deliver the certificate; retrying", "error", err)
				}
				d.writeErr.Store(&err)
				wait = backoff.Fail()
			} else {
				backoff, fault = retry.Counter{}, retry.Fault{}
				d.writeErr.Store(nil)
				d.written.Store(pair)
			}
			d.changed.Send()
		}
		select {
		case <-ctx.Done():
		case <-changed:
		case <-time.After(wait):
		}
	}
}

func (d *Delivery) write(pair *tls.Certificate) error {
	switch {
	case d.config.Dir != "":
		return d.writeDir(pair)
	case d.config.CertFile == "":
		return nil
	}
	// A manager serves a certificate that its store has refused so far.
	stored, err := pemfile.LoadWith(d.config.Keys, d.config.CertFile)
	if err == nil && (!slices.ContainsFunc(stored.Certificates, pair.Leaf.Equal) || len(stored.Certificates) < len(pair.Certificate)) {
		return fmt.Errorf("%s does not hold it yet", d.config.CertFile)
	}
	return err
}

// Conditions say whether the files hold the current certificate, and whether its hooks have run.
func (d *Delivery) Conditions() health.Conditions {
	pair := d.config.Source.Current()
	delivered := health.Check(health.Delivered, health.Readiness, "", nil)
	if err := d.writeErr.Load(); err != nil {
		delivered = health.Check(health.Delivered, health.Readiness, "WriteFailed", *err)
	} else if pair == nil || pair != d.written.Load() {
		delivered = health.Await(health.Delivered, health.Readiness, "Writing", errors.New("the certificate is not in its files yet"))
	}
	if len(d.config.Hooks) == 0 {
		return health.Conditions{delivered}
	}
	hooks := health.Await(health.HooksRun, health.Completion, "Running", errors.New("a hook has not succeeded yet"))
	if result := d.hooked.Load(); result != nil && result.pair == pair {
		hooks = health.Check(health.HooksRun, health.Completion, "HookFailed", result.err)
		hooks.Final = result.err != nil && !result.retrying
	}
	return health.Conditions{delivered, hooks}
}

// Changed returns a channel that is closed when the conditions may next have changed, but for a new certificate.
func (d *Delivery) Changed() <-chan struct{} { return d.changed.Changed() }
