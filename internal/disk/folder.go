package disk

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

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
