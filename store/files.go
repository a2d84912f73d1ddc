package store

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"

	"github.com/gofrs/flock"

	"github.com/certrotor/certrotor/internal/disk"
)

const keyMode = 0o600

// Files is the one writer of a certificate's files. Every write is atomic and
// durable, so a reader of [Config.CurrentPath] never finds it missing or torn.
type Files struct {
	config Config
	lock   *flock.Flock
	mu     sync.Mutex
	disk   disk.Writer
	links  bool
}

// Open makes the folder if need be and locks the certificate until [Files.Close].
// It refuses a second writer at once. Readers use [Read].
func Open(config Config) (*Files, error) {
	if err := config.validate(); err != nil {
		return nil, err
	}
	if err := os.MkdirAll(config.Dir, 0o755); err != nil {
		return nil, fmt.Errorf("%w; name a folder that this user can write", err)
	}
	lock := flock.New(filepath.Join(config.Dir, "."+config.Prefix+".lock"), flock.SetFlag(os.O_CREATE|os.O_RDWR))
	locked, err := lock.TryLock()
	if err != nil {
		return nil, fmt.Errorf("%w; name a folder that this user can write", err)
	}
	if !locked {
		return nil, fmt.Errorf("another process already keeps %q in %s; stop it, or use another folder", config.Prefix, config.Dir)
	}
	f := &Files{config: config, lock: lock, links: disk.HasSymlinks}
	f.removeLeftovers()
	return f, nil
}

// Close releases the lock.
func (f *Files) Close() error { return f.lock.Close() }

// SavePending replaces the pending request. Nil removes it.
func (f *Files) SavePending(pending *Pending) error {
	return f.write(func() error {
		if pending == nil {
			return f.disk.Remove(f.config.pendingPath())
		}
		data, err := encodePending(*pending)
		if err != nil {
			return err
		}
		return f.disk.WriteFile(f.config.pendingPath(), data, keyMode)
	})
}

func (f *Files) write(change func() error) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if !f.lock.Locked() {
		return errors.New("the store is closed")
	}
	// The folder may have been removed since Open.
	if err := os.MkdirAll(f.config.Dir, 0o755); err != nil {
		return err
	}
	return change()
}

// removeLeftovers deletes the temporary files of a writer that was killed, which may hold keys.
func (f *Files) removeLeftovers() {
	entries, _ := os.ReadDir(f.config.Dir)
	for _, entry := range entries {
		intended, isTemporary := disk.Leftover(entry.Name())
		_, isGeneration := f.config.generationDate(intended)
		path := filepath.Join(f.config.Dir, intended)
		if isTemporary && (isGeneration || path == f.config.CurrentPath() || path == f.config.pendingPath()) {
			_ = f.disk.Remove(filepath.Join(f.config.Dir, entry.Name()))
		}
	}
}
