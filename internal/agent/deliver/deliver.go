// Package deliver hands a certificate to other programs: as separate files, and
// with hooks after each change. It follows the certificate, and never holds it up.
package deliver

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"slices"
	"strings"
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

// A CASource is a trust.Syncer.
type CASource interface {
	// Bundle is nil until it has been read.
	Bundle() []byte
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

	// Dir, if set, gets the files of [Config.Names]. Those with a key have this Mode. Owner and Group are numeric.
	Dir          string
	Mode         fs.FileMode
	Owner, Group *int
	// CAs, if set, go with the certificate. Until it has read them, those in Dir stay.
	CAs CASource
	// Combined asks for key and chain in one file, and a PasswordFile for PKCS #12.
	Combined     bool
	PasswordFile string
	// Refresh, if set, brings a further copy up to date. It is called again and again.
	Refresh func(context.Context) error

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
	lock   *disk.Lock
	// written is what the files have.
	written  latest.Value[content]
	writeErr latest.Value[error]
	hooked   latest.Value[hookResult]
	changed  latest.Signal
}

type hookResult struct {
	content  *content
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
	if _, err := d.gather(nil); err != nil {
		return nil, err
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
		changed, casChanged := d.config.Source.Changed(), (<-chan struct{})(nil)
		if d.config.CAs != nil {
			casChanged = d.config.CAs.Changed()
		}
		// The files are looked at again and again, in case something empties their folder.
		wait := wallclock.FilePoll
		if pair := d.config.Source.Current(); pair != nil && (!d.isWritten(pair) || d.config.Dir != "" || d.config.Refresh != nil) {
			if err := d.write(ctx, pair); err != nil && ctx.Err() == nil {
				if fault.Set(err) {
					d.config.Logger.Error("cannot deliver the certificate; retrying", "error", err)
				}
				d.writeErr.Store(&err)
				wait = backoff.Fail()
			} else {
				backoff, fault = retry.Counter{}, retry.Fault{}
				d.writeErr.Store(nil)
			}
			d.changed.Send()
		}
		select {
		case <-ctx.Done():
		case <-changed:
		case <-casChanged:
		case <-time.After(wait):
		}
	}
}

func (d *Delivery) sourceCAs() []byte {
	if d.config.CAs == nil {
		return nil
	}
	return d.config.CAs.Bundle()
}

func (d *Delivery) isWritten(pair *tls.Certificate) bool {
	written, cas := d.written.Load(), d.sourceCAs()
	return written != nil && written.pair == pair && (cas == nil || bytes.Equal(cas, written.cas))
}

// gather leaves the CAs out if they are not known yet.
func (d *Delivery) gather(pair *tls.Certificate) (c *content, err error) {
	c = &content{pair: pair, cas: d.sourceCAs()}
	if d.config.CAs != nil && c.cas == nil && d.config.Dir != "" {
		c.cas = d.storedCAs()
	}
	if d.config.PasswordFile != "" {
		c.password, err = readPassword(d.config.PasswordFile)
	}
	return c, err
}

// write does nothing before the first CAs, which the source's own conditions tell of.
func (d *Delivery) write(ctx context.Context, pair *tls.Certificate) error {
	c, err := d.writeFiles(pair)
	if err == nil && c != nil && d.config.Refresh != nil {
		err = d.config.Refresh(ctx)
	}
	if err == nil && c != nil && !c.equal(d.written.Load()) {
		d.written.Store(c)
	}
	return err
}

func (d *Delivery) writeFiles(pair *tls.Certificate) (*content, error) {
	defer disk.IfHanging(func(err error) {
		d.config.Logger.Error("cannot deliver the certificate", "error", err)
		d.writeErr.Store(&err)
		d.changed.Send()
	})()
	c, err := d.gather(pair)
	switch {
	case err != nil || d.config.CAs != nil && c.cas == nil:
		return nil, err
	case d.config.Dir != "":
		return c, d.writeDir(c)
	case d.config.CertFile == "":
		return c, nil
	}
	// A manager serves a certificate that its store has refused so far.
	stored, err := pemfile.LoadWith(d.config.Keys, d.config.CertFile)
	if err == nil && (!slices.ContainsFunc(stored.Certificates, pair.Leaf.Equal) || len(stored.Certificates) < len(pair.Certificate)) {
		err = fmt.Errorf("%s does not hold it yet", d.config.CertFile)
	}
	return c, err
}

// Conditions say whether the files hold the current certificate, and whether its hooks have run.
func (d *Delivery) Conditions() health.Conditions {
	isWritten := d.isWritten(d.config.Source.Current())
	delivered := health.Check(health.Delivered, health.Readiness, "", nil)
	if err := d.writeErr.Load(); err != nil {
		delivered = health.Check(health.Delivered, health.Readiness, "WriteFailed", *err)
	} else if !isWritten {
		delivered = health.Await(health.Delivered, health.Readiness, "Writing", errors.New("the certificate is not in its files yet"))
	}
	// Until both are done, programs have the older certificate, which a gate must know.
	if delivered.Passing = false; len(d.config.Hooks) == 0 {
		return health.Conditions{delivered}
	}
	hooks := health.Await(health.HooksRun, health.Completion, "Running", errors.New("a hook has not succeeded yet"))
	if result := d.hooked.Load(); result != nil && isWritten && result.content == d.written.Load() {
		hooks = health.Check(health.HooksRun, health.Completion, "HookFailed", result.err)
		hooks.Final = result.err != nil && !result.retrying
		if failed, ok := errors.AsType[commandError](result.err); ok {
			hooks.Message, hooks.Output = strings.TrimSuffix(hooks.Message, ": "+failed.output), failed.output
		}
	}
	hooks.Passing = false
	return health.Conditions{delivered, hooks}
}

// Changed returns a channel that is closed when the conditions may next have changed, but for a new certificate.
func (d *Delivery) Changed() <-chan struct{} { return d.changed.Changed() }
