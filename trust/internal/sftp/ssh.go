package sftp

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/crypto/ssh"

	"github.com/certrotor/certrotor/internal/pemfile"
)

// sshFiles are the paths of the client's key and of the hosts' keys.
type sshFiles struct{ key, knownHosts string }

func (f sshFiles) withDefaults() (sshFiles, error) {
	if f.key != "" && f.knownHosts != "" {
		return f, nil
	}
	home, err := os.UserHomeDir()
	if err != nil {
		return f, fmt.Errorf("%w; name the SSH key and the known_hosts file", err)
	}
	folder := filepath.Join(home, ".ssh")
	if f.knownHosts == "" {
		f.knownHosts = filepath.Join(folder, "known_hosts")
	}
	for _, name := range []string{"id_ed25519", "id_ecdsa", "id_rsa"} {
		if _, err := os.Stat(filepath.Join(folder, name)); err == nil && f.key == "" {
			f.key = filepath.Join(folder, name)
		}
	}
	if f.key == "" {
		return f, fmt.Errorf("no SSH key in %s; name one", folder)
	}
	return f, nil
}

func (f sshFiles) clientConfig(at location) (*ssh.ClientConfig, error) {
	signer, err := f.signer()
	if err != nil {
		return nil, fmt.Errorf("the SSH key: %w", err)
	}
	text, err := pemfile.ReadText(f.knownHosts)
	if err != nil {
		return nil, fmt.Errorf("the known_hosts file: %w", err)
	}
	host := lookUp(f.knownHosts, text, at.addr)
	return &ssh.ClientConfig{
		User: at.user, Auth: []ssh.AuthMethod{ssh.PublicKeys(signer)},
		HostKeyCallback: host.check, HostKeyAlgorithms: host.algorithms(),
	}, nil
}

func (f sshFiles) signer() (ssh.Signer, error) {
	text, err := pemfile.ReadText(f.key)
	if err != nil {
		return nil, err
	}
	signer, err := ssh.ParsePrivateKey([]byte(text))
	if _, locked := errors.AsType[*ssh.PassphraseMissingError](err); locked {
		return nil, fmt.Errorf("%s has a passphrase; remove it from a copy with: ssh-keygen -p -N '' -f FILE", f.key)
	}
	if err != nil {
		return nil, fmt.Errorf("%s is not a private key in OpenSSH or PEM format", f.key)
	}
	return signer, nil
}

// explain says what to do about a refused login.
func (f sshFiles) explain(err error) error {
	if strings.Contains(err.Error(), "unable to authenticate") {
		return fmt.Errorf("the server refused the key %s; add its public key to the user's authorized_keys", f.key)
	}
	return err
}
