package disk

import (
	"errors"
	"io/fs"
	"os"

	"github.com/gofrs/flock"
)

// ErrLocked means that another holder has the lock.
var ErrLocked = errors.New("another process holds it")

// A Lock is an exclusive lock on a file. It is not safe for concurrent use.
type Lock struct{ file *flock.Flock }

// NewLock returns a Lock that is not held.
func NewLock(path string) Lock { return Lock{flock.New(path, flock.SetFlag(os.O_CREATE|os.O_RDWR))} }

// Hold takes the lock without waiting, unless it is held. A lock whose file
// was deleted keeps nobody out, so it is taken again.
func (l Lock) Hold() error {
	if l.file.Locked() && l.orphaned() {
		_ = l.file.Close()
	}
	locked, err := l.file.TryLock()
	if err == nil && !locked {
		return &fs.PathError{Op: "lock", Path: l.file.Path(), Err: ErrLocked}
	}
	return err
}

func (l Lock) orphaned() bool {
	held, heldErr := l.file.Stat()
	named, namedErr := os.Stat(l.file.Path())
	return errors.Is(namedErr, fs.ErrNotExist) || heldErr == nil && namedErr == nil && !os.SameFile(held, named)
}

// Release gives the lock up, and leaves its file.
func (l Lock) Release() error { return l.file.Close() }
