// Package localfile keeps a bundle in a file on this machine.
package localfile

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"os"
	"path/filepath"

	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/filewatch"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/trust/internal/bundle"
)

// NewMode lets anyone read a bundle, which holds no secret.
const NewMode fs.FileMode = 0o644

// ErrNotRegular refuses a folder or a device.
var ErrNotRegular = errors.New("it is not a regular file; name the file itself, not its folder")

// A Target is a file. Set its Path, which is absolute.
type Target struct {
	Path  string
	swept bool
}

// Changes yields whenever the file may have changed.
func (t *Target) Changes(ctx context.Context) iter.Seq[error] {
	return func(yield func(error) bool) {
		for range filewatch.Wakeups(ctx, filewatch.DefaultPoll, t.Path) {
			if !yield(nil) {
				return
			}
		}
	}
}

// Sync replaces the file unless it holds b.
func (t *Target) Sync(_ context.Context, b *bundle.Bundle) (result bundle.Synced, err error) {
	path := t.Path
	// A link stays, since others may read the file that it leads to.
	if resolved, err := filepath.EvalSymlinks(path); err == nil {
		path = resolved
	}
	if !holds(path, b.Text) {
		result.Wrote, err = true, replace(path, b.Text)
	}
	// Another replica may have finished first, and swept this one's temporary file away.
	if err != nil && !holds(path, b.Text) {
		return result, err
	}
	if result.Wrote || !t.swept {
		t.swept = true
		disk.RemoveLeftovers(path)
	}
	return result, nil
}

func holds(path string, text []byte) bool {
	data, err := pemfile.ReadFile(path)
	return err == nil && bytes.Equal(data, text)
}

func replace(path string, text []byte) error {
	mode := NewMode
	if old, err := os.Stat(path); err == nil {
		if !old.Mode().IsRegular() {
			return ErrNotRegular
		}
		mode = KeptMode(old.Mode(), isOurs(old))
	}
	err := disk.Writer{}.WriteFile(path, text, mode)
	if errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%w; make its folder first", err)
	}
	return err
}

// KeptMode is for the file that replaces one. If that changes its owner or
// group, anyone may read it, so that no reader is locked out.
func KeptMode(old fs.FileMode, sameOwner bool) fs.FileMode {
	if sameOwner {
		return old.Perm()
	}
	return old.Perm() | 0o444
}
