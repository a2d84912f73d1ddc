//go:build unix

package main

import (
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/certrotor/certrotor/internal/agent/control"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/store"
)

func TestAFolderThatHangsHoldsUpNoOtherRenewal(t *testing.T) {
	home, mount := t.TempDir(), t.TempDir()
	for name, report := range map[string]control.Report{"away": {Kind: control.Redirect, Dir: mount}, "db": {}} {
		reporter := control.NewReporter(store.Config{Dir: home, Prefix: name})
		reporter.Write(report)
		t.Cleanup(reporter.Close)
	}
	// Opening a pipe blocks as a dead mount does, until it has a writer.
	pipe := filepath.Join(mount, ".away-alive")
	testpki.Must(0, unix.Mkfifo(pipe, 0o600))
	t.Cleanup(func() { _ = testpki.Must(os.OpenFile(pipe, os.O_RDWR, 0)).Close() })

	root := newRootCommand(func(*slog.Logger) {})
	root.SetArgs([]string{"renew", home, "--timeout", "100ms"})
	root.SetOut(io.Discard)
	got := fmt.Sprint(root.ExecuteContext(t.Context()))
	for _, want := range []string{"the folder of away does not answer", "db is not renewed yet"} {
		if !strings.Contains(got, want) {
			t.Errorf("got %s, want %q", got, want)
		}
	}
}
