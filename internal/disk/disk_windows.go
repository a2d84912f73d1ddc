package disk

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"time"

	"golang.org/x/sys/windows"
)

// HasSymlinks reports whether any user can make a symbolic link.
const HasSymlinks = false

// create gives a private file its ACL from the start, since a handle that is
// opened under the folder's ACL would outlast a later change.
func create(path string, mode fs.FileMode) (*os.File, error) {
	if mode&0o004 != 0 {
		return os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	}
	user, userErr := currentUser()
	ownerOnly, attributesErr := admitting("", user)
	name, nameErr := windows.UTF16PtrFromString(path)
	if err := cmp.Or(userErr, attributesErr, nameErr); err != nil {
		return nil, err
	}
	handle, err := windows.CreateFile(name, windows.GENERIC_WRITE, 0, ownerOnly, windows.CREATE_NEW, windows.FILE_ATTRIBUTE_NORMAL, 0)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(handle), path), nil
}

// setMode does nothing: a mode could only set the read-only flag, which would block the next rename.
func setMode(*os.File, fs.FileMode) error { return nil }

// rename tries for two seconds, because Windows refuses while a reader holds either file open.
func rename(from, to string) error {
	source, sourceErr := windows.UTF16PtrFromString(from)
	target, err := windows.UTF16PtrFromString(to)
	if err := cmp.Or(sourceErr, err); err != nil {
		return err
	}
	for range 200 {
		err = windows.MoveFileEx(source, target, windows.MOVEFILE_REPLACE_EXISTING|windows.MOVEFILE_WRITE_THROUGH)
		if !errors.Is(err, windows.ERROR_ACCESS_DENIED) && !errors.Is(err, windows.ERROR_SHARING_VIOLATION) {
			break
		}
		time.Sleep(10 * time.Millisecond)
	}
	if err != nil {
		return &os.LinkError{Op: "rename", Old: from, New: to, Err: err}
	}
	return nil
}

// syncFolder does nothing: the rename writes through.
func syncFolder(string) error { return nil }

// CheckWritable returns nil, since only a write tells on Windows.
func CheckWritable(string) error { return nil }

// IsFull returns false, and leaves it to a failed write to tell.
func IsFull(string) bool { return false }
