// Package testfiles changes files in the ways that certificates arrive, for
// tests. It panics where only a broken test could fail.
package testfiles

import (
	"os"
	"path/filepath"
	"runtime"
	"slices"

	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

// Write replaces a file's content in place, and makes its folder if need be.
func Write(path string, parts ...[]byte) {
	testpki.Must(0, os.MkdirAll(filepath.Dir(path), 0o700))
	// Windows ignores the mode, and Wine lets everyone read a new file.
	if runtime.GOOS == "windows" && Read(path) == nil {
		Replace(path, parts...)
		return
	}
	testpki.Must(0, os.WriteFile(path, slices.Concat(parts...), 0o600))
}

// Replace renames a new file over path.
func Replace(path string, parts ...[]byte) {
	testpki.Must(0, disk.Writer{Volatile: true}.WriteFile(path, slices.Concat(parts...), 0o600))
}

// Read returns a file's content, or nil.
func Read(path string) []byte {
	data, _ := os.ReadFile(path)
	return data
}

// Mount changes dir as the kubelet changes a mounted Secret: each name is a link
// through ..data, which is swapped. Without symlinks it replaces each file.
func Mount(dir string, files map[string][]byte) {
	if !disk.HasSymlinks {
		for name, data := range files {
			Replace(filepath.Join(dir, name), data)
		}
		return
	}
	version, current := testpki.Must(os.MkdirTemp(dir, "..version")), filepath.Join(dir, "..data")
	for name, data := range files {
		Write(filepath.Join(version, name), data)
	}
	old, _ := os.Readlink(current)
	testpki.Must(0, disk.Writer{Volatile: true}.Symlink(filepath.Base(version), current))
	if old != "" {
		testpki.Must(0, os.RemoveAll(filepath.Join(dir, old)))
		return
	}
	for name := range files {
		testpki.Must(0, os.Symlink(filepath.Join("..data", name), filepath.Join(dir, name)))
	}
}

// MountTLS mounts a Secret with tls.crt, tls.key and ca.crt.
func MountTLS(dir string, pair, ca testpki.Pair) {
	Mount(dir, map[string][]byte{"tls.crt": pair.Cert, "tls.key": pair.Key, "ca.crt": ca.Cert})
}
