// Package disk replaces files and links atomically and durably: a reader, or a
// restart after a power cut, finds the old content or the new, never a mix.
package disk

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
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
	// Owner and Group, if set, are the numeric ones of new files.
	Owner, Group *int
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
	// The owner comes after the mode, which only an owner may set.
	if w.Owner != nil {
		if err := w.do("chown", func() error { return file.Chown(*w.Owner, -1) }); err != nil {
			return err
		}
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

// Exists reports whether path leads to something that this process can see.
func Exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// IsMissing reports whether path surely leads nowhere. After a permission error, it and [Exists] are both false.
func IsMissing(path string) bool {
	_, err := os.Stat(path)
	return errors.Is(err, fs.ErrNotExist)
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

// MkdirAll makes the folders that are missing with mode 0755, whatever the
// umask, which leaves it to each file's mode who reads it. On Windows it is [MkdirAllMasked].
func MkdirAll(path string) error {
	return mkdirAll(path, func(path string) error {
		if err := mkdir(path, 0o755); err != nil {
			return err
		}
		return os.Chmod(path, 0o755)
	})
}

// MkdirAllMasked is like os.MkdirAll. On Windows, a new folder admits only this
// account, the system and administrators, so that it passes [CheckFolder].
func MkdirAllMasked(path string, mode fs.FileMode) error {
	return mkdirAll(path, func(path string) error { return mkdir(path, mode) })
}

func mkdirAll(path string, makeOne func(path string) error) error {
	path = filepath.Clean(path)
	if _, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) && filepath.Dir(path) != path {
		if err := mkdirAll(filepath.Dir(path), makeOne); err != nil {
			return err
		}
		if err := makeOne(path); !errors.Is(err, fs.ErrExist) {
			return err
		}
	}
	return os.MkdirAll(path, 0o755) // This names what is in the way.
}

// ErrExposed is what the checks wrap when they refuse. Their errors say what to type.
var ErrExposed = errors.New("open to other users")

type kind int

const (
	folder kind = iota
	keyFile
)

// CheckFolder refuses, on Windows, a folder that another unprivileged account owns or can change.
// Any user there can make a folder under %ProgramData% before the agent does.
func CheckFolder(path string) error { return checkAccess(path, folder) }

// CheckKeyFile refuses, on Windows, a file that another unprivileged account owns, or can read or change.
func CheckKeyFile(path string) error { return checkAccess(path, keyFile) }

// WriteNew is like WriteFile, but fails with fs.ErrExist if path is taken.
func (w Writer) WriteNew(path string, data []byte, mode fs.FileMode) error {
	temp := filepath.Join(filepath.Dir(path), "."+filepath.Base(path)+tempMark+rand.Text()[:8])
	if err := w.WriteFile(temp, data, mode); err != nil {
		return err
	}
	defer func() { _ = w.Remove(temp) }()
	if err := w.Link(temp, path); err != nil {
		return err
	}
	return syncFolder(filepath.Dir(path))
}

// CheckPrefix refuses a start of file names that would hide them or lead out of their folder.
func CheckPrefix(prefix string) error {
	if prefix == "" || strings.HasPrefix(prefix, ".") || strings.ContainsAny(prefix, "/\\:\x00") {
		return fmt.Errorf("%q cannot start a file name; use a plain word such as my-agent", prefix)
	}
	return nil
}

// Route returns the folder entries that decide what an absolute path holds: each link
// on the way, and then the file, or the first entry that is missing.
func Route(path string) (links []string) {
	const maxLinks = 40 // Linux's limit for one path.
	at, ahead := fromRoot(path)
	for len(ahead) > 0 && len(links) < maxLinks {
		at, ahead = filepath.Join(at, ahead[0]), ahead[1:]
		info, err := os.Lstat(at)
		if err != nil {
			break
		}
		if info.Mode()&fs.ModeSymlink == 0 {
			continue
		}
		target, err := os.Readlink(at)
		if err != nil {
			break
		}
		links = append(links, at)
		root, steps := fromRoot(target)
		at, ahead = filepath.Dir(at), append(steps, ahead...)
		if filepath.IsAbs(target) {
			at = root
		}
	}
	return append(links, at)
}

func fromRoot(path string) (root string, steps []string) {
	volume := filepath.VolumeName(path)
	return volume + string(filepath.Separator), strings.Split(filepath.ToSlash(path[len(volume):]), "/")
}

// ErrLocked means that another holder has the lock.
var ErrLocked = errors.New("another process holds it")

// A Lock is an exclusive lock on a file. It is not safe for concurrent use.
type Lock struct {
	path string
	file *os.File
}

// NewLock returns a Lock that is not held.
func NewLock(path string) *Lock { return &Lock{path: path} }

// Hold takes the lock without waiting, unless it is held. A lock whose file
// was deleted keeps nobody out, so it is taken again.
func (l *Lock) Hold() (err error) {
	for !l.isHeld() {
		_ = l.Release()
		if l.file, err = os.OpenFile(l.path, os.O_CREATE|os.O_RDWR, 0o600); err != nil {
			return err
		}
		if err := tryLock(l.file, true); err != nil {
			_ = l.Release()
			return &fs.PathError{Op: "lock", Path: l.path, Err: err}
		}
	}
	return nil
}

func (l *Lock) isHeld() bool {
	if l.file == nil {
		return false
	}
	held, heldErr := l.file.Stat()
	named, namedErr := os.Stat(l.path)
	return !errors.Is(namedErr, fs.ErrNotExist) && (heldErr != nil || namedErr != nil || os.SameFile(held, named))
}

// Remove is [Lock.Release], and deletes the file of a lock that is held.
func (l *Lock) Remove() error {
	if held := l.isHeld(); held && runtime.GOOS != "windows" {
		_ = os.Remove(l.path)
	} else if held {
		defer func() { _ = os.Remove(l.path) }() // Windows refuses while anyone has it open.
	}
	return l.Release()
}

// Release gives the lock up, and leaves its file.
func (l *Lock) Release() (err error) {
	if l.file != nil {
		err = errors.Join(unlock(l.file), l.file.Close())
	}
	l.file = nil
	return err
}

// IsLocked reports whether someone holds the lock at path. It needs only the right to read.
func IsLocked(path string) bool {
	file, err := os.Open(path)
	if err != nil {
		return false
	}
	defer func() { _, _ = unlock(file), file.Close() }()
	return errors.Is(tryLock(file, false), ErrLocked)
}

// ErrHanging is for a call that has not returned after [Patience].
var ErrHanging = errors.New("its files do not answer; check the mounts of its folders")

// Patience is how long any disk takes at most.
const Patience = 6 * time.Second

// IfHanging calls report with [ErrHanging], unless done is called in time. done waits for report.
func IfHanging(report func(error)) (done func()) {
	reported := make(chan struct{})
	timer := time.AfterFunc(Patience, func() { report(ErrHanging); close(reported) })
	return func() {
		if !timer.Stop() {
			<-reported
		}
	}
}
