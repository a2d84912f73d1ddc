//go:build e2e

package e2e

import (
	"net"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/crypto/ssh/knownhosts"
	"golang.org/x/text/encoding/unicode"

	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

func TestKnownHostsMatchAsInOpenSSH(t *testing.T) {
	server, source := startOpenSSH(t), filepath.Join(t.TempDir(), "ca.crt")
	testfiles.Write(source, testpki.NewCA("ca").Cert)
	_, port, _ := net.SplitHostPort(server.addr)
	key := func(name string) string { return strings.TrimSpace(string(testfiles.Read(server.file(name + ".pub")))) }
	fill := strings.NewReplacer("HASHED_NAME", knownhosts.HashHostname("localhost"), "HASHED", knownhosts.HashHostname("[localhost]:"+port),
		"PORT", port, "KEY", key("ed25519"), "WRONG", key("user"), "SIGNED", key("ecdsa"), "CA", key("authority")).Replace
	ours := func(host string) (accepted bool, output string) {
		flags := server.flags(filepath.Join(t.TempDir(), "ca.crt"))
		flags[len(flags)-1] = strings.Replace(flags[len(flags)-1], "127.0.0.1", host, 1)
		output, code := run(t, append([]string{"trust", "--once", "--from", "file:" + source}, flags...)...)
		return code == 0, output
	}
	// The host's certificate names 127.0.0.1 alone.
	for _, test := range []struct {
		host, file string
		want       bool
	}{
		{"localhost", "[LocalHost]:PORT KEY", true},
		{"LocalHost", "[localhost]:PORT KEY", true},
		{"LocalHost", "HASHED KEY", true},
		{"localhost", "HASHED_NAME KEY", true},
		{"localhost", "localhost KEY", true},
		{"localhost", "other,l?cal* KEY with a long remark", true},
		{"localhost", "[localhost]:* KEY", true},
		{"localhost", "garbage\nlocalhost ssh-unknown AAAA\n  # remark\n\tlocalhost\tKEY\r", true},
		{"localhost", "localhost WRONG\nlocalhost KEY", true},
		{"localhost", "localhost WRONG\n[localhost]:PORT KEY", true},
		{"localhost", "[localhost]:PORT WRONG\nlocalhost KEY", false},
		{"localhost", "[localhost]:1 KEY", false},
		{"localhost", "localhos KEY", false},
		{"localhost", "[l]ocalhost KEY", false},
		{"localhost", "#localhost,localhost KEY", false},
		{"localhost", "l*,!LOCALHOST KEY", false},
		{"localhost", "localhost KEY\n@revoked * KEY", false},
		{"localhost", "localhost KEY\n@revoked localhost KEY", false},
		{"localhost", "localhost KEY\n@revoked other KEY", true},
		{"localhost", "@cert-authority * CA", false},
		{"localhost", "@cert-authority * CA\n[localhost]:PORT SIGNED", true},
		{"localhost", "@cert-authority * KEY", false},
		{"127.0.0.1", "@cert-authority * CA", true},
		{"127.0.0.1", "@cert-authority 127.* CA", true},
		{"127.0.0.1", "@cert-authority 10.* CA", false},
		{"127.0.0.1", "@cert-authority * WRONG", false},
		{"127.0.0.1", "@cert-authority * WRONG\n127.0.0.1 SIGNED", true},
		{"127.0.0.1", "@cert-authority * CA\n@revoked * CA", false},
		{"127.0.0.1", "@cert-authority * CA\n@revoked * SIGNED", false},
	} {
		testfiles.Write(server.file("known_hosts"), []byte(fill(test.file)+"\n"))
		// Which of a server's keys OpenSSH asks for is no part of the matching.
		algorithm := "ecdsa-sha2-nistp256-cert-v01@openssh.com"
		if strings.Contains(test.file, "KEY") {
			algorithm = "ssh-ed25519"
		}
		said, err := exec.Command("sftp", "-F", "none", "-b", "/dev/null", "-P", port, "-i", server.file("user"), "-oIdentitiesOnly=yes", "-oStrictHostKeyChecking=yes",
			"-oHostKeyAlgorithms="+algorithm, "-oUpdateHostKeys=no", "-oGlobalKnownHostsFile=/dev/null", "-oUserKnownHostsFile="+server.file("known_hosts"), test.host).CombinedOutput()
		if accepted, output := ours(test.host); accepted != test.want || (err == nil) != test.want {
			t.Errorf("%+v:\nOpenSSH: %v %s\nours: %v %s", test, err, said, accepted, output)
		}
	}

	utf16 := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder()
	testfiles.Write(server.file("known_hosts"), testpki.Must(utf16.Bytes([]byte(fill("localhost KEY\r\n")))))
	if accepted, output := ours("localhost"); !accepted {
		t.Errorf("as PowerShell saves it: %s", output)
	}
}
