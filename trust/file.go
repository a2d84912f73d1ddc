package trust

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
)

// newFileMode lets anyone read a bundle, which holds no secret.
const newFileMode fs.FileMode = 0o644

var errNotRegular = errors.New("it is not a regular file; name the file itself, not its folder")

// A fileTarget is the absolute path of a local file.
type fileTarget string

func (t fileTarget) changes(ctx context.Context) iter.Seq[error] {
	return func(yield func(error) bool) {
		for range filewatch.Wakeups(ctx, filewatch.DefaultPoll, string(t)) {
			if !yield(nil) {
				return
			}
		}
	}
}

func (t fileTarget) sync(_ context.Context, b *bundle) (outcome, error) {
	path, mode := string(t), newFileMode
	if data, err := pemfile.ReadFile(path); err == nil && bytes.Equal(data, b.text) {
		return outcome{}, nil
	}
	// A link stays, since others may read the file that it leads to.
	if resolved, err := filepath.EvalSymlinks(path); err == nil {
		path = resolved
	}
	if old, err := os.Stat(path); err == nil {
		if !old.Mode().IsRegular() {
			return outcome{}, errNotRegular
		}
		mode = keptMode(old.Mode(), isOurs(old))
	}
	err := disk.Writer{}.WriteFile(path, b.text, mode)
	if errors.Is(err, fs.ErrNotExist) {
		err = fmt.Errorf("%w; make its folder first", err)
	}
	return outcome{wrote: true}, err
}

// keptMode is for the file that replaces one. If that changes its owner or
// group, anyone may read it, so that no reader is locked out.
func keptMode(old fs.FileMode, sameOwner bool) fs.FileMode {
	if sameOwner {
		return old.Perm()
	}
	return old.Perm() | 0o444
}
