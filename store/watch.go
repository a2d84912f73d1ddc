package store

import (
	"context"
	"io/fs"
	"os"
	"slices"

	"github.com/certrotor/certrotor/internal/wallclock"
)

// Watch calls changed when the files may have changed, until ctx ends. A manager
// then writes again what is damaged or gone. It looks every five seconds.
func (f *Files) Watch(ctx context.Context, changed func()) {
	paths := []string{f.config.CurrentPath(), f.config.pendingPath(), f.config.lockPath()}
	for before := []fs.FileInfo(nil); wallclock.Sleep(ctx, wallclock.FilePoll); {
		now := make([]fs.FileInfo, len(paths))
		for i, path := range paths {
			now[i], _ = os.Stat(path)
		}
		if !slices.EqualFunc(before, now, unchanged) {
			changed()
		}
		before = now
	}
}

func unchanged(a, b fs.FileInfo) bool {
	return a == b || a != nil && b != nil && os.SameFile(a, b) && a.Size() == b.Size() && a.ModTime().Equal(b.ModTime())
}
