// Package swtpm runs Debian's software TPM on a Unix socket, for tests.
package swtpm

import (
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/certrotor/certrotor/internal/test/controlplane"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

// A TPM keeps its seeds from Stop to Resume, as a chip does through a power cut.
type TPM struct {
	t       testing.TB
	Socket  string
	process *controlplane.Process
}

// Start runs a new TPM until the test ends.
func Start(t testing.TB) *TPM {
	// A test's own folder can be too long for a socket's address.
	dir := testpki.Must(os.MkdirTemp("", "swtpm"))
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	tpm := &TPM{t: t, Socket: filepath.Join(dir, "socket")}
	tpm.Resume()
	return tpm
}

// Resume starts a stopped TPM.
func (tpm *TPM) Resume() {
	tpm.process = controlplane.StartProcess(tpm.t, exec.Command("swtpm", "socket", "--tpm2", "--tpmstate", "dir="+filepath.Dir(tpm.Socket),
		"--server", "type=unixio,path="+tpm.Socket, "--ctrl", "type=unixio,path="+tpm.Socket+".ctrl", "--flags", "not-need-init,startup-clear"))
	controlplane.Await(tpm.t, "swtpm", func() bool {
		conn, err := net.Dial("unix", tpm.Socket)
		if err == nil {
			_ = conn.Close()
		}
		return err == nil
	})
}

// Stop cuts the power.
func (tpm *TPM) Stop() {
	tpm.process.Kill()
	_ = os.Remove(tpm.Socket)
}

// Try runs a program of tpm2-tools, or OpenSSL with its TPM provider, against this TPM.
func (tpm *TPM) Try(program string, args ...string) (output string, err error) {
	cmd := exec.Command(program, args...)
	cmd.Env = append(os.Environ(), "TPM2TOOLS_TCTI=swtpm:path="+tpm.Socket, "TPM2OPENSSL_TCTI=swtpm:path="+tpm.Socket)
	out, err := cmd.CombinedOutput()
	return strings.TrimSpace(string(out)), err
}

// Run is Try for a program that must succeed.
func (tpm *TPM) Run(program string, args ...string) string {
	tpm.t.Helper()
	out, err := tpm.Try(program, args...)
	if err != nil {
		tpm.t.Fatalf("%s: %v\n%s", program, err, out)
	}
	return out
}

// WantNoHandles fails the test if an object is loaded.
func (tpm *TPM) WantNoHandles() {
	tpm.t.Helper()
	if handles := tpm.Run("tpm2_getcap", "handles-transient"); handles != "" {
		tpm.t.Errorf("these handles have leaked:\n%s", handles)
	}
}
