package store

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/store/internal/format"
)

const keyMode = 0o600

// Files is the one writer of a certificate's files. Every write is atomic and
// durable, so a reader of [Config.CurrentPath] never finds it missing or torn.
type Files struct {
	config Config
	mu     sync.Mutex
	lock   disk.Lock
	closed bool
	disk   disk.Writer
	links  bool
	// held means that this Files has loaded or saved a certificate.
	held bool
}

// Open makes the folder if need be and locks the certificate until [Files.Close].
// It refuses a second writer at once. On Windows it also refuses a folder that
// other users can change, and a key that they can read. Readers use [Read].
func Open(config Config) (*Files, error) {
	if err := config.validate(); err != nil {
		return nil, err
	}
	f := &Files{config: config, lock: disk.NewLock(config.lockPath()), links: disk.HasSymlinks}
	if err := f.claim(); errors.Is(err, ErrLocked) || errors.Is(err, disk.ErrExposed) {
		return nil, err
	} else if err != nil {
		return nil, fmt.Errorf("%w; name a folder that this user can write", err)
	}
	if err := f.checkKeyFiles(); err != nil {
		return nil, errors.Join(err, f.lock.Release())
	}
	f.removeLeftovers()
	f.finishSave()
	return f, nil
}

// claim runs before each write too, because the folder may have been removed since Open.
func (f *Files) claim() error {
	if err := disk.MkdirAllMasked(f.config.Dir, 0o755); err != nil {
		return err
	}
	if err := disk.CheckFolder(f.config.Dir); err != nil {
		return err
	}
	err := f.lock.Hold()
	if errors.Is(err, disk.ErrLocked) {
		return fmt.Errorf("%w %q in %s; stop it, or use another folder", ErrLocked, f.config.Prefix, f.config.Dir)
	}
	return err
}

// checkKeyFiles covers the files that may have been planted before the folder was closed to others.
func (f *Files) checkKeyFiles() error {
	paths := []string{f.config.CurrentPath(), f.config.updatedPath(), f.config.pendingPath(), f.config.path(keySuffix)}
	dates := f.config.generationsAmong(disk.RecentEntries(f.config.Dir))
	for _, date := range dates {
		paths = append(paths, f.config.generationPath(date))
	}
	for _, path := range paths {
		// Load deals with a file that is missing or unreadable.
		if err := disk.CheckKeyFile(path); errors.Is(err, disk.ErrExposed) {
			return err
		}
	}
	return nil
}

// Close releases the lock. If a write hangs, it returns an error after a second,
// and the lock goes when that write ends.
func (f *Files) Close() error {
	released := make(chan error, 1)
	go func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		f.closed = true
		released <- f.lock.Release()
	}()
	select {
	case err := <-released:
		return err
	case <-time.After(time.Second):
		return fmt.Errorf("a write to %s has not ended", f.config.Dir)
	}
}

// SavePending replaces the pending request. Nil removes it.
func (f *Files) SavePending(pending *Pending) error {
	return f.write(func() error {
		if pending == nil {
			return f.disk.Remove(f.config.pendingPath())
		}
		data, err := format.EncodePending(f.config.Keys, pending.Key, format.Note{Request: pending.Name, Since: pending.Since, LifetimeLimit: pending.LifetimeLimit})
		if err != nil {
			return err
		}
		return f.disk.WriteFile(f.config.pendingPath(), data, keyMode)
	})
}

func (f *Files) write(change func() error) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.closed {
		return errors.New("the store is closed")
	}
	if err := f.claim(); err != nil {
		return err
	}
	return change()
}

// removeLeftovers deletes the temporary files of a writer that was killed, which may hold keys.
func (f *Files) removeLeftovers() {
	disk.RemoveLeftoversIn(f.config.Dir, func(intended string) bool {
		_, isGeneration := f.config.generationDate(intended)
		return isGeneration || intended == f.config.Prefix+currentSuffix || intended == f.config.Prefix+pendingSuffix
	})
}

// Watch calls changed when the files may have changed, until ctx ends. A manager
// then writes again what is damaged or gone. It looks every five seconds.
func (f *Files) Watch(ctx context.Context, changed func()) {
	paths := []string{f.config.CurrentPath(), f.config.pendingPath(), f.config.lockPath()}
	for before := []fs.FileInfo(nil); wallclock.Sleep(ctx, wallclock.FilePoll); {
		now := make([]fs.FileInfo, len(paths))
		for i, path := range paths {
			now[i], _ = os.Stat(path)
		}
		if !slices.EqualFunc(before, now, unchanged) {
			changed()
		}
		before = now
	}
}

func unchanged(a, b fs.FileInfo) bool {
	return a == b || a != nil && b != nil && os.SameFile(a, b) && a.Size() == b.Size() && a.ModTime().Equal(b.ModTime())
}
