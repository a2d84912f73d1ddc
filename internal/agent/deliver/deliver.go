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
}

type hookResult struct {
	pair *tls.Certificate
	err  error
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
				fault.Set(err, func() { d.config.Logger.Error("cannot deliver the certificate; retrying", "error", err) })
				d.writeErr.Store(&err)
				wait = backoff.Fail()
			} else {
				backoff, fault = retry.Counter{}, retry.Fault{}
				d.writeErr.Store(nil)
				d.written.Store(pair)
			}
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

// Written returns nil if the files hold the current certificate, or else says why not.
func (d *Delivery) Written() error {
	if err := d.writeErr.Load(); err != nil {
		return *err
	}
	if pair := d.written.Load(); pair != nil && pair == d.config.Source.Current() {
		return nil
	}
	return errors.New("the certificate is not in its files yet")
}

// Finished reports whether the hooks are over for the current certificate, and how they ended.
func (d *Delivery) Finished() (bool, error) {
	if len(d.config.Hooks) == 0 {
		return d.Written() == nil, nil
	}
	if result := d.hooked.Load(); result != nil && result.pair == d.config.Source.Current() {
		return true, result.err
	}
	return false, nil
}

// Err is set while the files cannot be written, and after a hook has been given up.
func (d *Delivery) Err() error {
	if err := d.writeErr.Load(); err != nil {
		return *err
	}
	_, err := d.Finished()
	return err
}
