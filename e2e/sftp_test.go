//go:build e2e

package e2e

import (
	"bytes"
	"fmt"
	"net"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/crypto/ssh/knownhosts"

	"github.com/certrotor/certrotor/internal/test/controlplane"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

// An openSSH is a real sshd on loopback that gives the current user SFTP and no shell.
type openSSH struct {
	t         *testing.T
	dir, addr string
}

func startOpenSSH(t *testing.T) openSSH {
	s := openSSH{t, t.TempDir(), controlplane.FreeAddr()}
	for name, kind := range map[string]string{"user": "ed25519", "authority": "ed25519", "ed25519": "ed25519", "ecdsa": "ecdsa", "rsa": "rsa"} {
		s.keygen("-t", kind, "-N", "", "-f", name)
	}
	s.keygen("-s", "authority", "-I", "host", "-h", "-n", "127.0.0.1", "ecdsa.pub")
	testfiles.Write(s.file("sshd_config"), fmt.Appendf(nil, `ListenAddress %s
HostKey %[2]s/ed25519
HostKey %[2]s/ecdsa
HostKey %[2]s/rsa
HostCertificate %[2]s/ecdsa-cert.pub
AuthorizedKeysFile %[2]s/user.pub
AuthenticationMethods publickey
PidFile none
StrictModes no
DisableForwarding yes
Subsystem sftp internal-sftp
ForceCommand internal-sftp
`, s.addr, s.dir))
	if os.Geteuid() == 0 {
		// As root, sshd wants the folder that its service would make.
		check(t, os.MkdirAll("/run/sshd", 0o755))
	}
	controlplane.StartProcess(t, exec.Command("/usr/sbin/sshd", "-D", "-e", "-f", s.file("sshd_config")))
	controlplane.Await(t, "sshd", func() bool {
		conn, err := net.Dial("tcp", s.addr)
		return err == nil && conn.Close() == nil
	})
	s.know("", "ed25519")
	return s
}

func (s openSSH) file(name string) string { return filepath.Join(s.dir, name) }

func (s openSSH) keygen(args ...string) {
	cmd := exec.Command("ssh-keygen", args...)
	cmd.Dir = s.dir
	if out, err := cmd.CombinedOutput(); err != nil {
		s.t.Fatalf("ssh-keygen: %v\n%s", err, out)
	}
}

// know leaves one line in known_hosts.
func (s openSSH) know(marker, key string) {
	testfiles.Write(s.file("known_hosts"), []byte(marker+knownhosts.Normalize(s.addr)+" "), testfiles.Read(s.file(key+".pub")))
}

// flags make path a target.
func (s openSSH) flags(path string) []string {
	return []string{"--ssh-key", s.file("user"), "--ssh-known-hosts", s.file("known_hosts"), "--to", "sftp://" + testpki.Must(user.Current()).Username + "@" + s.addr + path}
}

func TestSFTPToOpenSSH(t *testing.T) {
	server, source, folder := startOpenSSH(t), filepath.Join(t.TempDir(), "ca.crt"), t.TempDir()
	target := filepath.Join(folder, `$(kubelet) \ca.crt`)
	sync := func(refusal string) os.FileInfo {
		t.Helper()
		out, code := run(t, append([]string{"trust", "--once", "--from", "file:" + source}, server.flags(target)...)...)
		if arrived := bytes.Equal(testfiles.Read(target), testfiles.Read(source)); (code == 0) != (refusal == "") || arrived != (code == 0) || !strings.Contains(out, refusal) {
			t.Fatalf("exit code %d, arrived: %v, want %q:\n%s", code, arrived, refusal, out)
		}
		return testpki.Must(os.Stat(target))
	}
	change := func() { testfiles.Write(source, testpki.NewCA("ca").Cert) }

	change()
	first := sync("")
	if again := sync(""); first.Mode() != 0o644 || !os.SameFile(first, again) || !again.ModTime().Equal(first.ModTime()) {
		t.Errorf("the mode is %v, or the same content was written again", first.Mode())
	}

	real, stale, recent := filepath.Join(folder, "real"), filepath.Join(folder, ".real.certrotor-tmp-OLD"), filepath.Join(folder, ".real.certrotor-tmp-NEW")
	check(t, os.Rename(target, real))
	check(t, os.Symlink("real", target))
	check(t, os.Chmod(real, 0o640))
	testfiles.Write(stale)
	testfiles.Write(recent)
	check(t, os.Chtimes(stale, time.Time{}, time.Now().Add(-2*time.Hour)))
	change()
	if next := sync(""); os.SameFile(first, next) || next.Mode() != 0o640 || !os.SameFile(next, testpki.Must(os.Stat(real))) {
		t.Errorf("it was not replaced by a rename behind the link, or its mode is %v", next.Mode())
	}
	if files := testpki.Must(os.ReadDir(folder)); len(files) != 3 || os.Remove(recent) != nil {
		t.Errorf("the folder holds %v", files)
	}

	for _, line := range [][2]string{{"", "ecdsa"}, {"", "rsa"}, {"@cert-authority ", "authority"}} {
		server.know(line[0], line[1])
		change()
		sync("")
	}
	server.know("", "ed25519")
	server.keygen("-H", "-f", "known_hosts")
	sync("")

	change()
	server.know("", "user")
	sync("host key differs")
	server.know("@cert-authority ", "user")
	sync("host is not in")
	testfiles.Write(server.file("known_hosts"))
	sync("host is not in")
	server.know("", "ed25519")
	check(t, os.Rename(server.file("authority"), server.file("user")))
	sync("authorized_keys")
}
