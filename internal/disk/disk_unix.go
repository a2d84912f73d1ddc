//go:build !windows

package disk

import (
	"cmp"
	"io/fs"
	"os"
)

// HasSymlinks reports whether any user can make a symbolic link.
const HasSymlinks = true

func create(path string, _ fs.FileMode) (*os.File, error) {
	return os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
}

func setMode(file *os.File, mode fs.FileMode) error { return file.Chmod(mode) }

func rename(from, to string) error { return os.Rename(from, to) }

func syncFolder(path string) error {
	folder, err := os.Open(path)
	if err != nil {
		return err
	}
	return cmp.Or(folder.Sync(), folder.Close())
}
