//go:build e2e

// Package e2e runs the binary and the library against a real control plane and
// real servers. A missing server fails a test.
package e2e

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/certrotor/certrotor/internal/test/controlplane"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

// binary is the certrotor program under test.
var binary string

func TestMain(m *testing.M) {
	dir := testpki.Must(os.MkdirTemp("", "certrotor-e2e"))
	defer func() { _ = os.RemoveAll(dir) }()
	binary = build(dir, "../cmd/certrotor")
	m.Run()
}

// build compiles a program into dir as a release is compiled, and returns its path.
func build(dir, source string) string {
	path := filepath.Join(dir, filepath.Base(source))
	cmd := exec.Command("go", "build", "-trimpath", "-ldflags=-s -w", "-o", path, source)
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0")
	if out, err := cmd.CombinedOutput(); err != nil {
		panic(fmt.Sprintf("build %s: %v\n%s", source, err, out))
	}
	return path
}

// start runs certrotor until the test ends.
func start(t *testing.T, args ...string) *controlplane.Process {
	t.Helper()
	return controlplane.StartProcess(t, exec.Command(binary, args...))
}

// run runs certrotor to its end, and returns its output and exit code.
func run(t *testing.T, args ...string) (output string, code int) {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), binary, args...)
	out, err := cmd.CombinedOutput()
	if cmd.ProcessState == nil {
		t.Fatal(err)
	}
	return string(out), cmd.ProcessState.ExitCode()
}

// served returns the certificate at addr if it verifies for host, or else nil.
func served(addr, host string, roots *x509.CertPool) *x509.Certificate {
	conn, err := tls.DialWithDialer(&net.Dialer{Timeout: 10 * time.Second}, "tcp", addr, &tls.Config{RootCAs: roots, ServerName: host})
	if err != nil {
		return nil
	}
	defer func() { _ = conn.Close() }()
	return conn.ConnectionState().PeerCertificates[0]
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
