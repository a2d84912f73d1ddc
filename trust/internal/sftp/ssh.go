package sftp

import (
	"bytes"
	"crypto/hmac"
	"crypto/sha1"
	"encoding/base64"
	"errors"
	"fmt"
	"net"
	"os"
	"path"
	"path/filepath"
	"slices"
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

// A knownHost is what a known_hosts file says of one server. It matches as
// OpenSSH does, which x/crypto's knownhosts does not: in any letter case, with
// wildcards across the port, and past lines that it cannot read.
type knownHost struct {
	file, name string
	// exact has the lines for the name and the port, and anyPort those for the name alone.
	exact, anyPort []knownKey
}

type knownKey struct {
	line   int
	marker string
	key    ssh.PublicKey
}

const authority, revoked = "@cert-authority", "@revoked"

func lookUp(file, text, addr string) knownHost {
	name, port, _ := net.SplitHostPort(strings.ToLower(addr))
	host := knownHost{file: file, name: name}
	for i, line := range strings.Split(text, "\n") {
		known, fields := knownKey{line: i + 1}, strings.Fields(line)
		if len(fields) > 0 && (fields[0] == authority || fields[0] == revoked) {
			known.marker, fields = fields[0], fields[1:]
		}
		if len(fields) < 3 || strings.HasPrefix(fields[0], "#") {
			continue
		}
		known.key, _, _, _, _ = ssh.ParseAuthorizedKey([]byte(fields[1] + " " + fields[2]))
		if known.key != nil && port != "22" && matches(fields[0], "["+name+"]:"+port) {
			host.exact = append(host.exact, known)
		}
		if known.key != nil && matches(fields[0], name) {
			host.anyPort = append(host.anyPort, known)
		}
	}
	return host
}

// matches takes a hashed name, or a list of patterns with *, ? and !.
func matches(patterns, name string) (matched bool) {
	if hashed, ok := strings.CutPrefix(patterns, "|1|"); ok {
		salt, sum, _ := strings.Cut(hashed, "|")
		key, _ := base64.StdEncoding.DecodeString(salt)
		hash := hmac.New(sha1.New, key)
		hash.Write([]byte(name))
		return sum == base64.StdEncoding.EncodeToString(hash.Sum(nil))
	}
	for pattern := range strings.SplitSeq(strings.ToLower(patterns), ",") {
		pattern, negated := strings.CutPrefix(pattern, "!")
		ok, _ := path.Match(strings.NewReplacer(`[`, `\[`, `\`, `\\`).Replace(pattern), name)
		if ok && negated {
			return false
		}
		matched = matched || ok
	}
	return matched
}

// check is an [ssh.HostKeyCallback].
func (h knownHost) check(_ string, _ net.Addr, key ssh.PublicKey) error {
	var signer ssh.PublicKey
	cert, isCertificate := key.(*ssh.Certificate)
	if isCertificate {
		key, signer = cert.Key, cert.SignatureKey
	}
	refusal := fmt.Errorf("the host is not in %s; check the key that ssh-keyscan shows, and add it", h.file)
	for _, lines := range [][]knownKey{h.exact, h.anyPort} {
		if has(lines, revoked, key) || has(lines, revoked, signer) {
			return fmt.Errorf("the host key is revoked in %s", h.file)
		}
		if has(lines, authority, signer) {
			refusal = h.checkCertificate(cert)
		}
		if refusal == nil || has(lines, "", key) {
			return nil
		}
		if i := slices.IndexFunc(lines, func(known knownKey) bool { return known.marker == "" }); i >= 0 {
			return fmt.Errorf("the host key differs from the one in %s, line %d; replace that line only if the host was rebuilt", h.file, lines[i].line)
		}
	}
	return refusal
}

func has(lines []knownKey, marker string, key ssh.PublicKey) bool {
	return key != nil && slices.ContainsFunc(lines, func(known knownKey) bool {
		return known.marker == marker && bytes.Equal(known.key.Marshal(), key.Marshal())
	})
}

func (h knownHost) checkCertificate(cert *ssh.Certificate) error {
	if cert.CertType != ssh.HostCert {
		return fmt.Errorf("%s shows a user's certificate, not a host's", h.name)
	}
	principal := h.name
	for _, pattern := range cert.ValidPrincipals {
		if ok, _ := path.Match(pattern, h.name); ok {
			principal = pattern
		}
	}
	return new(ssh.CertChecker).CheckCert(principal, cert)
}

// algorithms puts first the kinds of key that the file has for the host. A
// server has several, and would otherwise show one that cannot be checked.
func (h knownHost) algorithms() (preferred []string) {
	supported := ssh.SupportedAlgorithms().HostKeys
	for _, known := range slices.Concat(h.exact, h.anyPort) {
		for _, algorithm := range supported {
			if known.suits(algorithm) && !slices.Contains(preferred, algorithm) {
				preferred = append(preferred, algorithm)
			}
		}
	}
	return append(preferred, slices.DeleteFunc(supported, func(algorithm string) bool { return slices.Contains(preferred, algorithm) })...)
}

func (k knownKey) suits(algorithm string) bool {
	if strings.Contains(algorithm, "-cert-") {
		return k.marker == authority
	}
	return k.marker == "" && (algorithm == k.key.Type() || k.key.Type() == ssh.KeyAlgoRSA && strings.HasPrefix(algorithm, "rsa-sha2-"))
}
