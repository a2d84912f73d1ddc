//go:build !windows

package disk

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"syscall"
)

// HasSymlinks reports whether any user can make a symbolic link.
const HasSymlinks = true

// Open opens a file for reading.
func Open(path string) (*os.File, error) { return os.Open(path) }

func create(path string, _ fs.FileMode) (*os.File, error) {
	return os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
}

func mkdir(path string, mode fs.FileMode) error { return os.Mkdir(path, mode) }

// checkAccess has nothing to refuse: only root can make a folder in the usual places.
func checkAccess(string, kind) error { return nil }

func setMode(file *os.File, mode fs.FileMode) error { return file.Chmod(mode) }

func rename(from, to string) error { return os.Rename(from, to) }

func syncFolder(path string) error {
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	// Some network and shared-folder file systems cannot flush a folder at all.
	if err = dir.Sync(); errors.Is(err, syscall.EINVAL) || errors.Is(err, errors.ErrUnsupported) {
		err = nil
	}
	return cmp.Or(err, dir.Close())
}

// CheckWritable says why this process cannot make a file in dir. A folder that is missing may yet be made.
func CheckWritable(dir string) error {
	const writeAndSearch = 0o3
	if err := syscall.Access(dir, writeAndSearch); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return &fs.PathError{Op: "write to", Path: dir, Err: err}
	}
	return nil
}

// IsFull reports whether the folder's owner has no room there for a certificate and its key.
func IsFull(dir string) bool {
	const filesOfARotation = 2
	var room syscall.Statfs_t
	info, err := os.Stat(dir)
	if err != nil || syscall.Statfs(dir, &room) != nil {
		return false
	}
	mayUseReserve := info.Sys().(*syscall.Stat_t).Uid == 0
	noBlocks := room.Bfree < filesOfARotation || !mayUseReserve && room.Bavail < filesOfARotation
	// A file system without a limit gives zero as its total.
	return room.Blocks > 0 && noBlocks || room.Files > 0 && room.Ffree < filesOfARotation
}

func tryLock(file *os.File, exclusive bool) error {
	how := syscall.LOCK_SH
	if exclusive {
		how = syscall.LOCK_EX
	}
	if err := syscall.Flock(int(file.Fd()), how|syscall.LOCK_NB); !errors.Is(err, syscall.EWOULDBLOCK) {
		return err
	}
	return ErrLocked
}

// unlock does not leave it to Close, since a child that is being started shares the open file.
func unlock(file *os.File) error { return syscall.Flock(int(file.Fd()), syscall.LOCK_UN) }
