// Package localfile keeps a bundle in a file on this machine.
package localfile

import (
	"bytes"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"os"
	"path/filepath"
	"slices"
	"strings"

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
	Path string
	// synced means that the file has held a bundle of ours in this run.
	synced bool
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
		result.Wrote, err = true, t.replace(path, b)
	}
	// Another replica may have finished first, and swept this one's temporary file away.
	if err != nil && !holds(path, b.Text) {
		return result, err
	}
	if result.Wrote || !t.synced {
		t.synced = true
		disk.RemoveLeftovers(path)
	}
	return result, nil
}

func holds(path string, text []byte) bool {
	data, err := pemfile.ReadFile(path)
	return err == nil && bytes.Equal(data, text)
}

func (t *Target) replace(path string, b *bundle.Bundle) error {
	mode := NewMode
	if old, err := os.Stat(path); err == nil {
		if !old.Mode().IsRegular() {
			return ErrNotRegular
		}
		data, err := pemfile.ReadFile(path)
		if err := CheckReplaceable(data, err, b, t.synced); err != nil {
			return err
		}
		mode = KeptMode(old.Mode(), isOurs(old))
	}
	err := disk.Writer{}.WriteFile(path, b.Text, mode)
	if errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%w; make its folder first", err)
	}
	return err
}

// CheckReplaceable refuses a file with a private key. Unless the file was ours a moment ago,
// it also refuses one that cannot be read, or that is neither empty nor like an earlier form of the bundle.
func CheckReplaceable(old []byte, readErr error, b *bundle.Bundle, wasOurs bool) error {
	const staleCAs = 2 // A file that has missed a rollover has the old CA and a cross-signed one.
	const remedy = "; name another target, or move this one away"
	text, _ := pemfile.Text(old)
	contents, err := pemfile.ParseBundle(old)
	dropped := slices.DeleteFunc(contents.Certificates, b.Has)
	isLeaf := func(cert *x509.Certificate) bool { return !cert.IsCA && !bytes.Equal(cert.RawIssuer, cert.RawSubject) }
	switch {
	case strings.Contains(text, "PRIVATE KEY--"):
		return errors.New("it holds a private key, which the bundle would replace" + remedy)
	case wasOurs:
		return nil
	case readErr != nil:
		return fmt.Errorf("cannot tell what the bundle would replace: %w"+remedy, readErr)
	case err != nil && len(bytes.TrimSpace(old)) > 0 && !strings.Contains(text, "-----BEGIN CERTIFICATE-----"):
		return errors.New("it holds something other than CAs, which the bundle would replace" + remedy)
	case slices.ContainsFunc(dropped, isLeaf):
		return errors.New("it holds a certificate that is no CA, which the bundle would replace" + remedy)
	case len(dropped) > staleCAs:
		return fmt.Errorf("it holds %d CAs that the bundle lacks, as a system's roots would"+remedy, len(dropped))
	}
	return nil
}

// KeptMode is for the file that replaces one. If that changes its owner or
// group, anyone may read it, so that no reader is locked out.
func KeptMode(old fs.FileMode, sameOwner bool) fs.FileMode {
	if sameOwner {
		return old.Perm()
	}
	return old.Perm() | 0o444
}
