package store

import (
	"bytes"
	"cmp"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/pemfile"
)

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
	dates, err := f.config.generations()
	if err != nil {
		return err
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
