package hosts_test

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/rsa"
	"fmt"
	"maps"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/crypto/ssh"
	"golang.org/x/text/encoding/unicode"

	"github.com/certrotor/certrotor/internal/cluster/hosts"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

func line(key ssh.PublicKey) string { return strings.TrimSpace(string(ssh.MarshalAuthorizedKey(key))) }

func newKey() ssh.PublicKey { return testpki.Must(ssh.NewPublicKey(testpki.NewKey().Public())) }

// read returns "HOST=KEYS" for each host, with each key's letter, and then the number of lines left out.
func read(letters map[string]string, host, text string) string {
	keys, skipped, err := hosts.ReadKeys(strings.NewReader(text), host)
	if err != nil {
		return err.Error()
	}
	var got string
	for _, name := range slices.Sorted(maps.Keys(keys)) {
		got += name + "="
		for _, key := range keys[name] {
			got += letters[line(key)]
		}
		got += " "
	}
	return fmt.Sprint(got, len(skipped))
}

func TestReadKeysTakesFilesAsPeopleHaveThem(t *testing.T) {
	first := testpki.Must(ssh.NewPublicKey(ed25519.NewKeyFromSeed(make([]byte, 32)).Public()))
	certificate := &ssh.Certificate{Key: first, CertType: ssh.HostCert, ValidPrincipals: []string{"w1"}}
	if err := certificate.SignCert(rand.Reader, testpki.Must(ssh.NewSignerFromSigner(testpki.NewKey()))); err != nil {
		t.Fatal(err)
	}
	a, b, c := line(first), line(newKey()), line(newKey())
	weak := line(testpki.Must(ssh.NewPublicKey(testpki.Must(rsa.GenerateKey(rand.Reader, 1024)).Public())))
	letters := map[string]string{a: "A", b: "B", c: "C"}
	fleet := "# w1:22 SSH-2.0-OpenSSH\n10.0.0.1,W1. " + a + "\n[w1]:2222 " + b + " a comment\n\nw2,w2.example.com\t" + c + "\n"

	for name, test := range map[string]struct{ host, text, want string }{
		"a .pub file":               {"w1", a + " root@w1\n", "w1=A 0"},
		"several keys":              {"w1", a + "\n" + b, "w1=AB 0"},
		"a key and its certificate": {"w1", a + " root@w1\n" + line(certificate) + " root@w1", "w1=AA 0"},
		"two named keys of a type":  {"w1", "w1 " + b + "\nw1 " + c, "w1=BC 0"},
		"a host certificate":        {"w1", line(certificate), "w1=A 0"},
		"known_hosts":               {"", fleet, "w1=AB w2=C 0"},
		"one host of many":          {"w2.example.com", fleet, "w2.example.com=C 0"},
		"a scan by IP":              {"w1", "10.0.0.1 " + a + "\n10.0.0.1 " + b, "w1=AB 0"},
		"a revoked key":             {"", fleet + "@revoked * " + b, "w1=A w2=C 0"},
		"lines that are no use":     {"", "w1 " + a + "\n@cert-authority * " + b + "\n*.example.com " + b + "\n10.0.0.2 " + c + "\nw3 " + weak + "\nw4", "w1=A 5"},

		"two hosts' keys":        {"w1", b + "\n" + a + "\n" + c, "lines 1 and 3 look like the keys of two hosts"},
		"two hosts' comments":    {"w1", a + " root@w1\n" + b + " root@w2", "lines 1 and 2 look like the keys of two hosts"},
		"a host that is missing": {"w3", fleet, "none is called w3"},
		"no name":                {"", a, "hosts add NAME FILE"},
		"a weak key":             {"w1", weak, "line 1: a host key must be"},
		"a key cut short":        {"w1", a[:40], "line 1: not a host's public key"},
		"nothing":                {"w1", "# a comment\n", "no public key"},
		"a private key":          {"w1", string(testpki.NewCA("ca").Key), "hosts key --host-key"},
		"another format":         {"w1", "---- BEGIN SSH2 PUBLIC KEY ----\n", "ssh-keygen -i"},
		"too much":               {"w1", strings.Repeat("#", 4<<20+1), "4 MiB"},
	} {
		crlf := strings.ReplaceAll(test.text, "\n", "\r\n")
		utf16 := testpki.Must(unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(crlf))
		for _, text := range []string{test.text, "\ufeff" + crlf, strings.ReplaceAll(test.text, "\n", "\r"), utf16} {
			if got := read(letters, test.host, text); !strings.Contains(got, test.want) {
				t.Errorf("%s: got %q, want %q", name, got, test.want)
			}
		}
	}
}

func TestReadKeysFindsANameThatOpenSSHHasHashed(t *testing.T) {
	a, b, path := line(newKey()), line(newKey()), filepath.Join(t.TempDir(), "known_hosts")
	testfiles.Write(path, []byte("w1 "+a+"\nw2 "+b+"\n"))
	if out, err := exec.Command("ssh-keygen", "-H", "-f", path).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	for host, want := range map[string]string{"w2": "w2=B 0", "w3": "none is called w3", "": "name in clear"} {
		if got := read(map[string]string{a: "A", b: "B"}, host, string(testfiles.Read(path))); !strings.Contains(got, want) {
			t.Errorf("%q: got %q, want %q", host, got, want)
		}
	}
}
