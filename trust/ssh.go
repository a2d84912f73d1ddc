package trust

import (
	"crypto/ed25519"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/crypto/ssh"
	"golang.org/x/crypto/ssh/knownhosts"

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

func (f sshFiles) clientConfig(u sftpURL) (*ssh.ClientConfig, error) {
	signer, err := f.signer()
	if err != nil {
		return nil, fmt.Errorf("the SSH key: %w", err)
	}
	check, err := knownhosts.New(f.knownHosts)
	if err != nil {
		return nil, fmt.Errorf("the known_hosts file: %w", err)
	}
	return &ssh.ClientConfig{
		User: u.user, Auth: []ssh.AuthMethod{ssh.PublicKeys(signer)},
		HostKeyCallback: check, HostKeyAlgorithms: f.algorithms(check, u.addr),
	}, nil
}

func (f sshFiles) signer() (ssh.Signer, error) {
	data, err := pemfile.ReadFile(f.key)
	if err != nil {
		return nil, err
	}
	text, err := pemfile.Text(data)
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

// algorithms puts first the kinds of key that known_hosts has for addr. A server
// has several, and would otherwise show one that cannot be checked.
func (f sshFiles) algorithms(check ssh.HostKeyCallback, addr string) (preferred []string) {
	// The refusal of a key that no host has lists the known ones.
	nobody, _ := ssh.NewPublicKey(make(ed25519.PublicKey, ed25519.PublicKeySize))
	refusal, ok := errors.AsType[*knownhosts.KeyError](check(addr, new(net.TCPAddr), nobody))
	if !ok {
		return nil
	}
	data, _ := os.ReadFile(f.knownHosts)
	lines := strings.Split(string(data), "\n")
	var certificates, plain []string
	for _, algorithm := range ssh.SupportedAlgorithms().HostKeys {
		if strings.Contains(algorithm, "-cert-") {
			certificates = append(certificates, algorithm)
		} else {
			plain = append(plain, algorithm)
		}
	}
	for _, known := range refusal.Want {
		switch {
		case known.Line <= len(lines) && strings.HasPrefix(strings.TrimSpace(lines[known.Line-1]), "@cert-authority"):
			preferred = append(preferred, certificates...)
		case known.Key.Type() == ssh.KeyAlgoRSA:
			preferred = append(preferred, ssh.KeyAlgoRSASHA512, ssh.KeyAlgoRSASHA256)
		case slices.Contains(plain, known.Key.Type()):
			preferred = append(preferred, known.Key.Type())
		}
	}
	return distinct(append(preferred, plain...))
}

// explain says what to do about a failed handshake.
func (f sshFiles) explain(err error) error {
	refusal, refused := errors.AsType[*knownhosts.KeyError](err)
	switch {
	case refused && len(refusal.Want) == 0:
		return fmt.Errorf("the host is not in %s; check the key that ssh-keyscan shows, and add it", f.knownHosts)
	case refused:
		return fmt.Errorf("the host key differs from the one in %s, line %d; replace that line only if the host was rebuilt", f.knownHosts, refusal.Want[0].Line)
	case strings.Contains(err.Error(), "unable to authenticate"):
		return fmt.Errorf("the server refused the key %s; add its public key to the user's authorized_keys", f.key)
	}
	return err
}
