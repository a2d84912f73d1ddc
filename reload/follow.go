package reload

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/certrotor/certrotor/internal/filewatch"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/retry"
)

// Status is a snapshot of a [KeyPair] or a [Pool].
type Status struct {
	// LoadedAt is when the content in use was read. It is zero while there is none.
	LoadedAt time.Time
	// NotAfter is the expiry of the certificate or its first intermediate to expire, or of the pool's longest-lived CA.
	NotAfter time.Time
	// Err says why the files cannot be used as they are now, or is nil.
	Err error
	// Loads counts the contents taken into use, the first included.
	Loads uint64
	// Failures counts the faults. One that lasts counts once.
	Failures uint64
}

// A follower holds the last good content of some files.
type follower[T any] struct {
	what  string
	paths []string
	poll  time.Duration
	log   *slog.Logger
	// read returns held itself if the files hold nothing new.
	read func(held *T) (next *T, notAfter time.Time, err error)

	fault   retry.Fault
	value   latest.Value[T]
	status  latest.Value[Status]
	running atomic.Bool
}

// open reads the files for the first time. It fails only where waiting would not help.
func (f *follower[T]) open(poll time.Duration, log *slog.Logger) error {
	if poll < 0 {
		return errors.New("reload: Poll is negative")
	}
	f.poll, f.log = cmp.Or(poll, filewatch.DefaultPoll), cmp.Or(log, slog.Default()).With("file", f.paths[0])
	f.status.Store(new(Status))
	status := f.refresh()
	if pemfile.IsForeign(status.Err) {
		return status.Err
	}
	return nil
}

func (f *follower[T]) refresh() Status {
	status, held := *f.status.Load(), f.value.Load()
	next, notAfter, err := f.read(held)
	switch {
	case err != nil:
		next = held
	case next != held:
		status.LoadedAt, status.NotAfter = time.Now(), notAfter
		status.Loads++
	}
	if f.fault.IsNew(err) {
		status.Failures++
	}
	status.Err = err
	f.value.Store(next)
	f.status.Store(&status)
	return status
}

func (f *follower[T]) run(ctx context.Context) error {
	if !f.running.CompareAndSwap(false, true) {
		return errors.New("reload: Run is already running")
	}
	defer f.running.Store(false)
	var reported Status
	for range filewatch.Wakeups(ctx, f.poll, f.paths...) {
		status := f.refresh()
		f.report(reported, status)
		reported = status
	}
	return nil
}

func (f *follower[T]) report(before, now Status) {
	switch {
	case now.Err == nil && now.Loads != before.Loads:
		f.log.Info("loaded the "+f.what, "expires", now.NotAfter)
	case now.Err == nil && before.Err != nil:
		f.log.Info("the files hold the " + f.what + " in use again")
	case now.Err == nil || now.Failures == before.Failures:
	case now.Loads == 0:
		f.log.Error("waiting for a usable "+f.what, "error", now.Err)
	default:
		f.log.Warn("keeping the last good "+f.what, "error", now.Err)
	}
}

// current is for handshakes, which must fail without a value.
func (f *follower[T]) current() (*T, error) {
	if value := f.value.Load(); value != nil {
		return value, nil
	}
	return nil, f.explain(fmt.Errorf("no %s yet", f.what))
}

func (f *follower[T]) wait(ctx context.Context) (*T, error) {
	value, err := f.value.Wait(ctx)
	if err != nil {
		return nil, f.explain(err)
	}
	return value, nil
}

func (f *follower[T]) explain(err error) error {
	if cause := f.status.Load().Err; cause != nil {
		return fmt.Errorf("%w: %w", err, cause)
	}
	return err
}
