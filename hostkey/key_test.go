package hostkey_test

import (
	"bytes"
	"crypto"
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"

	"golang.org/x/crypto/ssh"
	"golang.org/x/text/encoding/unicode"

	"github.com/certrotor/certrotor/hostkey"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

func publicLine(key crypto.Signer) string {
	return strings.TrimSpace(string(ssh.MarshalAuthorizedKey(testpki.Must(ssh.NewPublicKey(key.Public())))))
}

func write(t *testing.T, data []byte) (path string) {
	path = filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(path, data, 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func sshKeygen(t *testing.T, input string, args ...string) string {
	t.Helper()
	if runtime.GOOS == "windows" {
		t.Skip("OpenSSH is the reference on Unix")
	}
	var stderr strings.Builder
	cmd := exec.Command("ssh-keygen", args...)
	cmd.Stdin, cmd.Stderr = strings.NewReader(input), &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("ssh-keygen %s: %v\n%s", args, err, &stderr)
	}
	return strings.TrimSpace(string(out))
}

func newSSHKey(t *testing.T, options string) (path string) {
	path = filepath.Join(t.TempDir(), "ssh_host_key")
	sshKeygen(t, "", append([]string{"-q", "-N", "", "-C", "", "-f", path}, strings.Fields(options)...)...)
	return path
}

func keyKinds() []string {
	return []string{"-t ed25519", "-t ecdsa", "-t ecdsa -b 384", "-t ecdsa -b 521 -m PKCS8", "-t rsa -b 2048", "-t rsa -b 2048 -m PEM"}
}

func TestLoadTakesKeysAsPeopleSaveThem(t *testing.T) {
	for _, kind := range keyKinds() {
		path := newSSHKey(t, kind)
		clean, want := testpki.Must(os.ReadFile(path)), sshKeygen(t, "", "-y", "-f", path)
		for name, data := range map[string][]byte{
			"clean":           clean,
			"BOM and CRLF":    append([]byte("\ufeff"), bytes.ReplaceAll(clean, []byte("\n"), []byte("\r\n"))...),
			"UTF-16":          testpki.Must(unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().Bytes(clean)),
			"text, indented":  append([]byte("worker-1: |\n  "), bytes.ReplaceAll(clean, []byte("\n"), []byte("\n  "))...),
			"no last newline": bytes.TrimSpace(clean),
		} {
			if key, err := hostkey.Load(write(t, data)); err != nil || publicLine(key) != want {
				t.Errorf("%s, %s: %v", kind, name, err)
			}
		}
	}
}

func TestABadKeyFileIsNamedAndKept(t *testing.T) {
	good := newSSHKey(t, "-t ed25519")
	text := testpki.Must(os.ReadFile(good))
	for path, want := range map[string]string{
		good + ".pub":                            "not its .pub file",
		write(t, nil):                            "no private key",
		write(t, text[:200]):                     "cut short",
		write(t, bytes.Repeat(text, 2)):          "several",
		newSSHKey(t, "-t ed25519 -a 1 -N words"): "ssh-keygen -p",
		newSSHKey(t, "-t rsa -b 1024"):           "2048 to 8192",
	} {
		before := testpki.Must(os.ReadFile(path))
		if _, err := hostkey.LoadOrCreate(path); err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), path) {
			t.Errorf("got %v, want %q", err, want)
		}
		if !bytes.Equal(before, testpki.Must(os.ReadFile(path))) {
			t.Errorf("the file for %q changed", want)
		}
	}
}

func TestCallersThatRaceMakeOnePrivateKey(t *testing.T) {
	path := filepath.Join(t.TempDir(), "new", "host.key")
	if _, err := hostkey.Load(path); !errors.Is(err, fs.ErrNotExist) {
		t.Fatalf("Load gives %v", err)
	}
	var group sync.WaitGroup
	lines := make([]string, 8)
	for i := range lines {
		group.Go(func() { lines[i] = publicLine(testpki.Must(hostkey.LoadOrCreate(path))) })
	}
	group.Wait()
	// ssh-keygen refuses a key that others may read.
	want := sshKeygen(t, "", "-y", "-f", path)
	for _, line := range lines {
		if line != want {
			t.Errorf("a caller got %s, but the file has %s", line, want)
		}
	}
	if files := testpki.Must(os.ReadDir(filepath.Dir(path))); len(files) != 1 {
		t.Errorf("the folder holds %v", files)
	}
}
