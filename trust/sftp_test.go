package trust_test

import (
	"bytes"
	"context"
	"encoding/pem"
	"io"
	"net"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/crypto/ssh"

	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/trust"
)

func TestSFTPReplacesAFileOnlyWhenItDiffers(t *testing.T) {
	for inURL, folder := range map[string]string{`/C:\k\ca%201.crt`: "/C:/k", "/C:/k/ca 1.crt": "/C:/k", "/$(x);?#/ca 1.crt": "/$(x);?#"} {
		server := newSSHD(t, inURL)
		files, syncer := server.files(t), newSyncer(server.config)
		wantError(t, syncer.Once(t.Context()), "create a file in "+folder)
		testpki.Must(0, files.MkdirAll(folder))
		for writes := uint64(1); writes <= 2; writes++ {
			// The same length, so that only the content tells them apart.
			text := append([]byte{'#', byte('0' + writes), '\n'}, bytes.TrimLeft(testfiles.Read(server.source), "#1\n")...)
			testfiles.Write(server.source, text)
			testpki.Must(0, syncer.Once(t.Context()))
			testpki.Must(0, syncer.Once(t.Context()))
			got := testpki.Must(io.ReadAll(testpki.Must(files.Open(folder + "/ca 1.crt"))))
			if status := syncer.Status().Targets[0]; !bytes.Equal(got, text) || status.Changes != writes || len(testpki.Must(files.ReadDir(folder))) != 1 {
				t.Fatalf("%s: %+v, and the file holds:\n%s", inURL, status, got)
			}
		}
	}
}

func TestSFTPDoesNotReplaceAFileThatIsNoBundle(t *testing.T) {
	for want, text := range foreignFiles() {
		server := newSSHD(t, "/ca.crt")
		file := testpki.Must(server.files(t).Create("/ca.crt"))
		testpki.Must(file.Write(text))
		testpki.Must(0, file.Close())
		wantError(t, newSyncer(server.config).Once(t.Context()), want)
		if got := testpki.Must(io.ReadAll(testpki.Must(server.files(t).Open("/ca.crt")))); !bytes.Equal(got, text) {
			t.Errorf("%s: the file was replaced", want)
		}
	}
}

func TestSFTPChecksBothKeysAtEachConnection(t *testing.T) {
	server := newSSHD(t, "/ca.crt")
	syncer := newSyncer(server.config)
	server.know(newSSHKey())
	wantError(t, syncer.Once(t.Context()), "host key differs")
	testfiles.Write(server.config.KnownHostsFile)
	wantError(t, syncer.Once(t.Context()), "host is not in")
	if _, err := server.files(t).Stat("/ca.crt"); err == nil {
		t.Error("an unknown host got the file")
	}
	for _, key := range server.hostKeys {
		server.know(key)
		if err := syncer.Once(t.Context()); err != nil {
			t.Errorf("with only its %s key known: %v", key.PublicKey().Type(), err)
		}
	}
	server.newUserKey()
	wantError(t, syncer.Once(t.Context()), "authorized_keys")
}

func TestSFTPFindsOrRefusesTheKeyAtTheStart(t *testing.T) {
	config, home := newSSHD(t, "/ca.crt").config, t.TempDir()
	t.Setenv("HOME", home)
	t.Setenv("USERPROFILE", home)
	key, knownHosts := testfiles.Read(config.SSHKeyFile), testfiles.Read(config.KnownHostsFile)
	config.SSHKeyFile, config.KnownHostsFile = "", ""
	_, err := trust.New(config)
	wantError(t, err, "no SSH key in")
	for want, text := range map[string][]byte{
		"has a passphrase":     pem.EncodeToMemory(testpki.Must(ssh.MarshalPrivateKeyWithPassphrase(testpki.NewKey(), "", []byte("x")))),
		"is not a private key": key[:200],
		"the known_hosts file": key,
	} {
		testfiles.Write(filepath.Join(home, ".ssh", "id_ecdsa"), text)
		_, err = trust.New(config)
		wantError(t, err, want)
	}
	testfiles.Write(filepath.Join(home, ".ssh", "id_ecdsa"), []byte("\ufeff"), bytes.ReplaceAll(key, []byte("\n"), []byte("\r\n")))
	testfiles.Write(filepath.Join(home, ".ssh", "known_hosts"), []byte("\ufeff"), knownHosts)
	testpki.Must(0, newSyncer(config).Once(t.Context()))
}

func TestSFTPLetsGoOfASilentServer(t *testing.T) {
	server, silent := newSSHD(t, "/ca.crt"), testpki.Must(net.Listen("tcp", "127.0.0.1:0"))
	defer func() { _ = silent.Close() }()
	server.config.Targets[0] = trust.Target(strings.Replace(string(server.config.Targets[0]), server.addr, silent.Addr().String(), 1))
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		conn := testpki.Must(silent.Accept())
		testpki.Must(conn.Read(make([]byte, 1)))
		cancel()
		_, _ = io.Copy(io.Discard, conn)
	}()
	wantError(t, newSyncer(server.config).Once(ctx), "no answer from")
}
