package disk_test

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

// The store's tests fail each operation in turn.

func TestWriteFileReplacesTheContentAndTheMode(t *testing.T) {
	path := filepath.Join(t.TempDir(), "file")
	for _, mode := range []fs.FileMode{0o666, 0o600} {
		testpki.Must(0, disk.Writer{}.WriteFile(path, []byte(mode.String()), mode))
		got := testpki.Must(os.Stat(path)).Mode()
		if string(testpki.Must(os.ReadFile(path))) != mode.String() || got != mode && runtime.GOOS != "windows" {
			t.Errorf("got mode %v, want %v and that as the content", got, mode)
		}
	}
}

func TestOneFaultIsOneErrorText(t *testing.T) {
	path := filepath.Join(t.TempDir(), "missing", "file")
	first, second := disk.Writer{}.WriteFile(path, nil, 0o600), disk.Writer{}.WriteFile(path, nil, 0o600)
	if !errors.Is(first, fs.ErrNotExist) || first.Error() != second.Error() {
		t.Errorf("got %v, and then %v", first, second)
	}
}

func TestLeftoverKnowsTheFileOfAKilledWriter(t *testing.T) {
	dir := t.TempDir()
	killed := disk.Writer{Before: func(operation string) error {
		return map[string]error{"rename": fs.ErrClosed, "remove": fs.ErrClosed}[operation]
	}}
	_ = killed.WriteFile(filepath.Join(dir, "a.pem"), nil, 0o600)
	if intended, ok := disk.Leftover(testpki.Must(os.ReadDir(dir))[0].Name()); !ok || intended != "a.pem" {
		t.Errorf("got %q, %t", intended, ok)
	}
	if _, ok := disk.Leftover(".a.pem"); ok {
		t.Error("a hidden file counts as a leftover")
	}
}
