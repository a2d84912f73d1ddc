package main

import (
	"bytes"
	"io"
	"log/slog"
	"slices"
	"strings"
	"testing"

	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

func trustOnce(t *testing.T, flags string) error {
	root := newRootCommand(func(*slog.Logger) {})
	root.SetErr(io.Discard)
	root.SetArgs(append([]string{"trust", "--once", "--kubeconfig", "absent"}, strings.Fields(flags)...))
	return root.ExecuteContext(t.Context())
}

func TestTrustBetweenFilesNeedsNoCluster(t *testing.T) {
	t.Chdir(t.TempDir())
	a, b := testpki.NewCA("a").Cert, testpki.NewCA("b").Cert
	testfiles.Write("a,1.crt", a)
	testfiles.Write("b.crt", b)
	t.Setenv("CERTROTOR_TO", "file:one.crt\nfile:two.crt")
	if err := trustOnce(t, "--from file:a,1.crt --from file:b.crt"); err != nil {
		t.Fatal(err)
	}
	for _, name := range []string{"one.crt", "two.crt"} {
		if !bytes.Equal(testfiles.Read(name), slices.Concat(a, b)) {
			t.Errorf("%s does not hold both CAs", name)
		}
	}
}

func TestTrustSaysWhatIsWrong(t *testing.T) {
	t.Chdir(t.TempDir())
	for flags, want := range map[string]string{
		"--from file:a":                                          "--from and --to are required",
		"--from file:a file:b --to file:c":                       "--from before each source",
		"--from a --to file:b":                                   "file:PATH",
		"--from file:a --to file:b --overlap -1s":                "write a duration as",
		"--from file:a --to crd:b":                               "--kubeconfig",
		"--from file:a --to sftp://u@localhost/b --ssh-key lost": "lost",
		"--from file:missing --to file:b":                        "file:missing",
	} {
		if err := trustOnce(t, flags); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got the error %v, want %q", flags, err, want)
		}
	}
}
