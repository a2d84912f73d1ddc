// Package disk replaces files and links atomically and durably: a reader, or a
// restart after a power cut, finds the old content or the new, never a mix.
package disk

import (
	"cmp"
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"
)

// A Writer changes files. The zero Writer is ready to use.
type Writer struct {
	// Before, if set, runs ahead of each file operation, and its error becomes
	// that operation's. Tests use it to fail each step of a write in turn.
	Before func(operation string) error
	// Group, if set, is the numeric group of new files.
	Group *int
	// Volatile skips the flushes, for files that need not survive a power cut.
	Volatile bool
	// NoFolderFlush leaves it to a later write in the same folder to make a new name durable.
	NoFolderFlush bool
}

func (w Writer) do(operation string, run func() error) error {
	if w.Before != nil {
		if err := w.Before(operation); err != nil {
			return err
		}
	}
	return run()
}

// WriteFile replaces path with a file of exactly this mode, whatever the umask.
// On Windows, a mode that keeps others out becomes an owner-only ACL.
func (w Writer) WriteFile(path string, data []byte, mode fs.FileMode) error {
	return w.replace(path, func(temp string) error {
		var file *os.File
		if err := w.do("create", func() (err error) { file, err = create(temp, mode); return err }); err != nil {
			return err
		}
		return cmp.Or(w.fill(file, data, mode), file.Close())
	})
}

func (w Writer) fill(file *os.File, data []byte, mode fs.FileMode) error {
	if w.Group != nil {
		if err := w.do("chown", func() error { return file.Chown(-1, *w.Group) }); err != nil {
			return err
		}
	}
	if err := w.do("chmod", func() error { return setMode(file, mode) }); err != nil {
		return err
	}
	if err := w.do("write", func() error { _, err := file.Write(data); return err }); err != nil || w.Volatile {
		return err
	}
	return w.do("sync", file.Sync)
}

// Symlink replaces path with a link to target. It needs [HasSymlinks].
func (w Writer) Symlink(target, path string) error {
	return w.replace(path, func(temp string) error {
		return w.do("symlink", func() error { return os.Symlink(target, temp) })
	})
}

// Rename moves a file within its folder, over any that is there.
func (w Writer) Rename(from, to string) error {
	if err := w.do("rename", func() error { return rename(from, to) }); err != nil || w.Volatile || w.NoFolderFlush {
		return err
	}
	return w.do("sync folder", func() error { return syncFolder(filepath.Dir(to)) })
}

// Link gives a file a second name, which must be free.
func (w Writer) Link(from, to string) error {
	return w.do("link", func() error { return os.Link(from, to) })
}

// Remove deletes path if it exists.
func (w Writer) Remove(path string) error {
	err := w.do("remove", func() error { return os.Remove(path) })
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

const tempMark = ".certrotor-tmp-"

func (w Writer) replace(path string, prepare func(temp string) error) error {
	temp := filepath.Join(filepath.Dir(path), "."+filepath.Base(path)+tempMark+rand.Text()[:8])
	err := prepare(temp)
	if err == nil {
		err = w.Rename(temp, path)
	}
	if err != nil {
		_ = w.Remove(temp)
		// The temporary name differs each time, which would make one fault look like many.
		if cause := errors.Unwrap(err); cause != nil {
			err = cause
		}
		return &fs.PathError{Op: "write", Path: path, Err: err}
	}
	return nil
}

// Leftover reports whether name is a temporary file that a killed Writer left,
// and returns the name that it was to get.
func Leftover(name string) (intended string, ok bool) {
	name, hidden := strings.CutPrefix(name, ".")
	intended, _, marked := strings.Cut(name, tempMark)
	return intended, hidden && marked
}

// RemoveLeftovers deletes the temporary files that killed writers of path left. Only its one writer may call it.
func RemoveLeftovers(path string) {
	RemoveLeftoversIn(filepath.Dir(path), func(intended string) bool { return intended == filepath.Base(path) })
}

// RemoveLeftoversIn is like RemoveLeftovers, for the names in dir that ours picks.
func RemoveLeftoversIn(dir string, ours func(intended string) bool) {
	for _, entry := range recentListing(dir).leftovers {
		if intended, ok := Leftover(entry.Name()); ok && ours(intended) {
			_ = os.Remove(filepath.Join(dir, entry.Name()))
		}
	}
}

// A listing is a folder's entries in the order of their names, and those among them that are leftovers.
type listing struct{ all, leftovers []os.DirEntry }

// listings has a func() listing for each large folder that was read a moment ago.
var listings sync.Map

// RecentEntries lists a folder, in the order of the names, for a check that may miss a new file.
func RecentEntries(dir string) []os.DirEntry { return recentListing(dir).all }

// recentListing reads a large folder once in ten seconds, so that opening all of its certificates does not take time by their square.
func recentListing(dir string) listing {
	const large, keep = 200, 10 * time.Second
	read, shared := listings.LoadOrStore(dir, sync.OnceValue(func() listing {
		all, _ := os.ReadDir(dir)
		return listing{all, slices.DeleteFunc(slices.Clone(all), func(entry os.DirEntry) bool { return !strings.Contains(entry.Name(), tempMark) })}
	}))
	found := read.(func() listing)()
	if !shared && len(found.all) < large {
		listings.Delete(dir)
	} else if !shared {
		time.AfterFunc(keep, func() { listings.Delete(dir) })
	}
	return found
}

// SamePath reports whether two paths are spelled alike, or lead to one file that exists.
func SamePath(a, b string) bool {
	if a == b {
		return true
	}
	infoA, errA := os.Stat(a)
	infoB, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(infoA, infoB)
}
