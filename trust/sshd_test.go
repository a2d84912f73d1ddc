package trust_test

import (
	"bytes"
	"crypto/ed25519"
	"encoding/pem"
	"errors"
	"io"
	"net"
	"path/filepath"
	"sync"
	"testing"

	"github.com/pkg/sftp"
	"golang.org/x/crypto/ssh"
	"golang.org/x/crypto/ssh/knownhosts"

	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/trust"
)

// An sshd is an SFTP server on loopback with its files in memory. The
// end-to-end tests use OpenSSH; this one also runs on Windows, and can have a drive C:.
type sshd struct {
	addr     string
	handlers sftp.Handlers
	// hostKeys are an ECDSA and an Ed25519 key.
	hostKeys []ssh.Signer
	config   trust.Config
	source   string
}

// newSSHD admits the user CORP\core. Its config carries a file to this path.
func newSSHD(t *testing.T, path string) *sshd {
	listener := testpki.Must(net.Listen("tcp", "127.0.0.1:0"))
	s := &sshd{addr: listener.Addr().String(), handlers: sftp.InMemHandler()}
	s.config, s.source, _ = fileToFile(t)
	s.config.Targets[0] = trust.Target(`sftp://CORP\core@` + s.addr + path)
	s.config.SSHKeyFile, s.config.KnownHostsFile = filepath.Join(t.TempDir(), "id"), filepath.Join(t.TempDir(), "known_hosts")
	testfiles.Write(s.source, ca("a"))
	user := s.newUserKey()
	config := &ssh.ServerConfig{PublicKeyCallback: func(conn ssh.ConnMetadata, key ssh.PublicKey) (*ssh.Permissions, error) {
		if conn.User() != `CORP\core` || !bytes.Equal(key.Marshal(), user.Marshal()) {
			return nil, errors.New("unknown")
		}
		return nil, nil
	}}
	_, edKey, _ := ed25519.GenerateKey(nil)
	s.hostKeys = []ssh.Signer{newSSHKey(), testpki.Must(ssh.NewSignerFromKey(edKey))}
	for _, key := range s.hostKeys {
		config.AddHostKey(key)
	}
	s.know(s.hostKeys[0])

	var serving sync.WaitGroup
	t.Cleanup(func() { _ = listener.Close(); serving.Wait() })
	serving.Go(func() {
		// Under Wine, Accept can fail for one connection.
		for conn, err := listener.Accept(); !errors.Is(err, net.ErrClosed); conn, err = listener.Accept() {
			if err == nil {
				serving.Go(func() { s.serve(conn, config) })
			}
		}
	})
	return s
}

func newSSHKey() ssh.Signer { return testpki.Must(ssh.NewSignerFromSigner(testpki.NewKey())) }

func (s *sshd) newUserKey() ssh.PublicKey {
	key := testpki.NewKey()
	testfiles.Write(s.config.SSHKeyFile, pem.EncodeToMemory(testpki.Must(ssh.MarshalPrivateKey(key, ""))))
	return testpki.Must(ssh.NewPublicKey(key.Public()))
}

func (s *sshd) know(key ssh.Signer) {
	testfiles.Write(s.config.KnownHostsFile, []byte(knownhosts.Line([]string{s.addr}, key.PublicKey())+"\r\n"))
}

func (s *sshd) serve(conn net.Conn, config *ssh.ServerConfig) {
	defer func() { _ = conn.Close() }()
	_, channels, requests, err := ssh.NewServerConn(conn, config)
	if err != nil {
		return
	}
	go ssh.DiscardRequests(requests)
	for offer := range channels {
		if channel, requests, err := offer.Accept(); err == nil {
			_ = (<-requests).Reply(true, nil)
			s.serveFiles(channel)
		}
	}
}

func (s *sshd) serveFiles(stream io.ReadWriteCloser) {
	server := sftp.NewRequestServer(stream, s.handlers)
	_ = server.Serve()
	_ = server.Close()
}

// files returns a client that needs no login.
func (s *sshd) files(t *testing.T) *sftp.Client {
	near, far := net.Pipe()
	go s.serveFiles(far)
	client := testpki.Must(sftp.NewClientPipe(near, near))
	t.Cleanup(func() { _ = client.Close() })
	return client
}
