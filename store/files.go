package store

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/store/internal/format"
)

const keyMode = 0o600

// Files is the one writer of a certificate's files. Every write is atomic and
// durable, so a reader of [Config.CurrentPath] never finds it missing or torn.
type Files struct {
	config Config
	mu     sync.Mutex
	lock   *disk.Lock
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

// Close releases the lock, and deletes its file. If a write hangs, it returns an error after a second,
// and the lock goes when that write ends.
func (f *Files) Close() error {
	released := make(chan error, 1)
	go func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		f.closed = true
		released <- f.lock.Remove()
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
func (f *Files) Watch(ctx context.Context, changed func()) { Watch(ctx, f.config, changed) }

// Watch is [Files.Watch] for a reader.
func Watch(ctx context.Context, config Config, changed func()) {
	paths := []string{config.CurrentPath(), config.pendingPath(), config.lockPath()}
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

const defaultKeep = 3

// Save writes entry as a new generation, makes that the current one, and
// removes the oldest. After an error the current file is still a whole pair.
func (f *Files) Save(entry Entry) error {
	return f.write(func() error { return f.save(entry) })
}

func (f *Files) save(entry Entry) error {
	f.held = true
	data, err := f.config.encodeEntry(entry)
	if err != nil {
		return err
	}
	// The listing of a large folder may be some seconds old, so the current generation is looked up too.
	dates := f.config.generationsAmong(disk.RecentEntries(f.config.Dir))
	if current, ok := f.config.generationDate(filepath.Base(f.config.resolve(f.config.CurrentPath()))); ok && (len(dates) == 0 || current.After(dates[0])) {
		dates = slices.Insert(dates, 0, current)
	}
	// Names only ever rise, also for two saves in a second or after the clock is set back.
	date := time.Now().UTC().Truncate(time.Second)
	if len(dates) > 0 {
		newest, _ := pemfile.ReadFile(f.config.generationPath(dates[0]))
		if bytes.Equal(newest, data) {
			date, dates = dates[0], dates[1:] // This is a retry.
		} else if !date.After(dates[0]) {
			date = dates[0].Add(time.Second)
		}
	}
	generation := f.config.generationPath(date)
	// The folder's flush after the link covers this name too. Should a power cut
	// keep the link alone, Load falls back to the generation before.
	writer := f.disk
	writer.NoFolderFlush = true
	if err := writer.WriteFile(generation, data, keyMode); err != nil {
		return err
	}
	if err := f.makeCurrent(generation, data); err != nil {
		return err
	}
	// The pair is safe now. What cannot be removed goes at the next save.
	for _, old := range dates[min(len(dates), cmp.Or(f.config.Keep, defaultKeep)-1):] {
		_ = f.disk.Remove(f.config.generationPath(old))
	}
	if len(dates) > 0 {
		f.releaseWatchers(dates[0])
	}
	if info, err := os.Lstat(f.config.updatedPath()); err == nil && info.Mode().Type() == fs.ModeSymlink {
		_ = f.disk.Remove(f.config.updatedPath())
	}
	return nil
}

// makeCurrent links relatively, so that the folder works under any mount path.
// Without links, the current file is a copy.
func (f *Files) makeCurrent(generation string, data []byte) error {
	if f.links {
		return f.disk.Symlink(filepath.Base(generation), f.config.CurrentPath())
	}
	return f.disk.WriteFile(f.config.CurrentPath(), data, keyMode)
}

// releaseWatchers replaces an old generation with a copy of itself. Kubernetes' servers
// watch the file that the link led to, and follow the link again only when that file goes.
// The copy is only a fallback for a pair that is on disk already, so nobody waits for its flush.
func (f *Files) releaseWatchers(date time.Time) {
	path := f.config.generationPath(date)
	if data, err := pemfile.ReadFile(path); err == nil && f.links {
		writer := f.disk
		writer.Volatile = true
		_ = writer.WriteFile(path, data, keyMode)
	}
}

// finishSave makes up for a kill just before releaseWatchers.
func (f *Files) finishSave() {
	dates := f.config.generationsAmong(disk.RecentEntries(f.config.Dir))
	if len(dates) < 2 {
		return
	}
	newest, newestErr := os.Stat(f.config.generationPath(dates[0]))
	previous, previousErr := os.Stat(f.config.generationPath(dates[1]))
	if newestErr == nil && previousErr == nil && !previous.ModTime().After(newest.ModTime()) {
		f.releaseWatchers(dates[1])
	}
}
