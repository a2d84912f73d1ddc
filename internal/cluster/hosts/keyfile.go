package hosts

import (
	"bytes"
	"crypto/hmac"
	"crypto/sha1"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"

	"golang.org/x/crypto/ssh"

	"github.com/certrotor/certrotor/hostkey"
	"github.com/certrotor/certrotor/internal/pemfile"
)

// ReadKeys takes public keys in OpenSSH's one-line form, or as known_hosts and ssh-keyscan have
// them. It returns those of one host, or with no name those of all, and says which lines it left out.
// It never quotes its input, which may be a private key.
func ReadKeys(input io.Reader, host string) (keys map[string][]ssh.PublicKey, skipped []error, err error) {
	data, err := io.ReadAll(io.LimitReader(input, pemfile.MaxSize+1))
	if err != nil {
		return nil, nil, err
	}
	if len(data) > pemfile.MaxSize {
		return nil, nil, errors.New("it is larger than the limit of 4 MiB; split it")
	}
	f, err := parseKeyFile(data)
	if err != nil {
		return nil, nil, err
	}
	if host == "" {
		keys, err = f.keysByHost()
		return keys, f.skipped, err
	}
	own, err := f.keysOf(host)
	return map[string][]ssh.PublicKey{host: own}, f.skipped, err
}

type keyFile struct {
	skipped []error
	lines   []keyLine
}

type keyLine struct {
	number int
	// hosts is empty for a key alone.
	hosts string
	key   ssh.PublicKey
	// origin is the host in a comment of the form USER@HOST, as ssh-keygen writes it.
	origin string
}

func parseKeyFile(data []byte) (*keyFile, error) {
	text, err := pemfile.Text(data)
	switch {
	case err != nil:
		return nil, err
	case strings.Contains(text, "PRIVATE KEY"):
		return nil, errors.New("it holds a private key; print the public half with: certrotor hosts key --host-key FILE")
	case strings.Contains(text, "BEGIN SSH2 PUBLIC KEY"), strings.Contains(text, "BEGIN PUBLIC KEY"):
		return nil, errors.New("the key is not in OpenSSH's one-line form; convert it with: ssh-keygen -i -f FILE, adding -m PKCS8 for PEM")
	}
	f, revoked := new(keyFile), map[string]bool{}
	for i, text := range strings.Split(strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(text), "\n") {
		fields := strings.Fields(text)
		if len(fields) == 0 || fields[0][0] == '#' {
			continue
		}
		line, err := parseKeyLine(fields)
		line.number = i + 1
		switch {
		case err != nil:
			f.skip(line, err.Error())
		case fields[0] == "@revoked":
			revoked[string(line.key.Marshal())] = true
		default:
			f.lines = append(f.lines, line)
		}
	}
	f.lines = slices.DeleteFunc(f.lines, func(line keyLine) bool { return revoked[string(line.key.Marshal())] })
	switch {
	case len(f.lines) > 0:
		return f, nil
	case len(f.skipped) > 0:
		return nil, f.skipped[0]
	}
	return nil, errors.New("it holds no public key, or only revoked ones; if it is from ssh-keyscan, check that the host answered")
}

func (f *keyFile) skip(line keyLine, why string) {
	f.skipped = append(f.skipped, fmt.Errorf("line %d: %s", line.number, why))
}

func parseKeyLine(fields []string) (line keyLine, err error) {
	switch fields[0] {
	case "@cert-authority":
		return line, errors.New("a certificate authority is no host's own key")
	case "@revoked":
		fields = fields[1:]
	}
	for i := 0; i < 2 && i+1 < len(fields) && line.key == nil; i++ {
		line.hosts = strings.Join(fields[:i], "")
		line.key, _, _, _, _ = ssh.ParseAuthorizedKey([]byte(fields[i] + " " + fields[i+1]))
		if line.key != nil && line.key.Type() != fields[i] {
			line.key = nil
		}
		if i+3 == len(fields) {
			_, line.origin, _ = strings.Cut(fields[i+2], "@")
		}
	}
	if certificate, ok := line.key.(*ssh.Certificate); ok {
		line.key = certificate.Key
	}
	plain, ok := line.key.(ssh.CryptoPublicKey)
	if !ok || strings.HasPrefix(line.key.Type(), "sk-") {
		return line, errors.New("not a host's public key in OpenSSH's one-line form, with or without host names before it")
	}
	return line, hostkey.CheckKey(plain.CryptoPublicKey())
}

// names leaves out patterns and ports. A hashed line has none.
func (l keyLine) names() (names []string) {
	for text := range strings.SplitSeq(l.hosts, ",") {
		if host, _, err := net.SplitHostPort(text); err == nil {
			text = host
		}
		if name, err := Name(text); err == nil {
			names = append(names, name)
		}
	}
	return names
}

func (l keyLine) isFor(host string) bool {
	hashed, isHashed := strings.CutPrefix(l.hosts, "|1|")
	if !isHashed {
		return l.hosts == "" || slices.Contains(l.names(), host)
	}
	salt, sum, _ := strings.Cut(hashed, "|")
	key, _ := base64.StdEncoding.DecodeString(salt)
	hash := hmac.New(sha1.New, key)
	hash.Write([]byte(host))
	return sum == base64.StdEncoding.EncodeToString(hash.Sum(nil))
}

// keysOf returns the keys for a host's name. A file about one host, as from ssh-keyscan, may call it otherwise.
func (f *keyFile) keysOf(host string) ([]ssh.PublicKey, error) {
	var own, all []ssh.PublicKey
	if err := f.checkBareKeys(); err != nil {
		return nil, err
	}
	for _, line := range f.lines {
		if line.isFor(host) {
			own = append(own, line.key)
		}
		if line.hosts == f.lines[0].hosts {
			all = append(all, line.key)
		}
	}
	switch {
	case len(own) > 0:
		return own, nil
	case len(all) == len(f.lines):
		return all, nil
	}
	return nil, fmt.Errorf("it has several hosts, and none is called %s; pass only that host's lines, as from: ssh-keygen -F HOST", host)
}

// checkBareKeys refuses keys without host names that cannot all be one host's, which has one key of each type.
func (f *keyFile) checkBareKeys() error {
	var bare []keyLine
	for _, line := range f.lines {
		if line.hosts != "" {
			continue
		}
		for _, other := range bare {
			sameType, otherOrigin := line.key.Type() == other.key.Type(), line.origin != other.origin && line.origin != "" && other.origin != ""
			if (sameType || otherOrigin) && !bytes.Equal(line.key.Marshal(), other.key.Marshal()) {
				return fmt.Errorf("lines %d and %d look like the keys of two hosts, of which either could then pose as the other; "+
					"give each host's file on its own, or start each line with its host's name", other.number, line.number)
			}
		}
		if !slices.ContainsFunc(bare, func(other keyLine) bool { return other.key.Type() == line.key.Type() }) {
			bare = append(bare, line)
		}
	}
	return nil
}

// keysByHost gives each key to the first name on its line that is no IP, and adds the other lines to skipped.
func (f *keyFile) keysByHost() (map[string][]ssh.PublicKey, error) {
	keys := map[string][]ssh.PublicKey{}
	for _, line := range f.lines {
		names := slices.DeleteFunc(line.names(), func(name string) bool { return net.ParseIP(name) != nil })
		if len(names) == 0 {
			f.skip(line, "it has no name, or only an IP, a pattern or a hash")
			continue
		}
		keys[names[0]] = append(keys[names[0]], line.key)
	}
	if len(keys) == 0 {
		return nil, errors.New("no line has a host's name in clear; give it with: certrotor hosts add NAME FILE")
	}
	return keys, nil
}
