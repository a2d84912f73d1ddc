package disk

import (
	"crypto/rand"
	"io/fs"
	"path/filepath"
)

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
