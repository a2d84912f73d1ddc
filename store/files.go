package store

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"

	"github.com/certrotor/certrotor/internal/disk"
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
}

// Open makes the folder if need be and locks the certificate until [Files.Close].
// It refuses a second writer at once. Readers use [Read].
func Open(config Config) (*Files, error) {
	if err := config.validate(); err != nil {
		return nil, err
	}
	f := &Files{config: config, lock: disk.NewLock(filepath.Join(config.Dir, "."+config.Prefix+".lock")), links: disk.HasSymlinks}
	if err := f.claim(); errors.Is(err, disk.ErrLocked) {
		return nil, fmt.Errorf("another process already keeps %q in %s; stop it, or use another folder", config.Prefix, config.Dir)
	} else if err != nil {
		return nil, fmt.Errorf("%w; name a folder that this user can write", err)
	}
	f.removeLeftovers()
	return f, nil
}

// claim runs before each write too, because the folder may have been removed since Open.
func (f *Files) claim() error {
	if err := os.MkdirAll(f.config.Dir, 0o755); err != nil {
		return err
	}
	return f.lock.Hold()
}

// Close releases the lock.
func (f *Files) Close() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.closed = true
	return f.lock.Release()
}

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
