package deliver

import (
	"crypto"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/pemfile"
)

// versionName matches a version's folder. It ends in the digest of its key, unless an earlier release made it.
var versionName = regexp.MustCompile(`^` + regexp.QuoteMeta(versionPrefix) + `[A-Z2-7]{10}(?:-([0-9a-f]{16}))?$`)

func digest(data []byte) string { return fmt.Sprintf("%.8x", sha256.Sum256(data)) }

// refuseForeign names a file that a write would replace, and that is not ours.
func (d *Delivery) refuseForeign() error {
	find := d.foreignAmongLinks
	if !disk.HasSymlinks {
		find = d.foreignAmongCopies
	}
	if path := find(); path != "" {
		return fmt.Errorf("%s was written by something else; move it away, or name another folder", path)
	}
	return nil
}

func (d *Delivery) foreignAmongLinks() string {
	for _, name := range []string{CertName, KeyName} {
		if target, err := os.Readlink(d.in(name)); !errors.Is(err, fs.ErrNotExist) && target != filepath.Join(dataLink, name) {
			return d.in(name)
		}
	}
	switch version, err := os.Readlink(d.in(dataLink)); {
	case errors.Is(err, fs.ErrNotExist):
	case !versionName.MatchString(version):
		return d.in(dataLink)
	case d.hasForeignKey(version):
		return d.in(version, KeyName)
	}
	return ""
}

// hasForeignKey reports whether another key was written through the link, as cp does. Mere damage is no key.
func (d *Delivery) hasForeignKey(version string) bool {
	ours := versionName.FindStringSubmatch(version)[1]
	data, _ := pemfile.ReadFile(d.in(version, KeyName))
	contents, err := pemfile.Parse(data)
	_, unreadable := errors.AsType[*pemfile.KeyError](err)
	return unreadable || ours != "" && slices.ContainsFunc(contents.Keys, func(key crypto.Signer) bool {
		encoded, _ := pemfile.EncodeKey(key)
		return digest(encoded) != ours
	})
}

// Without links, the file recordName has the digests of what we wrote.
func (d *Delivery) foreignAmongCopies() string {
	record, err := os.ReadFile(d.in(recordName))
	if _, lockErr := os.Stat(d.in(lockName)); errors.Is(err, fs.ErrNotExist) && lockErr == nil {
		return "" // An earlier release kept this folder, and no record.
	}
	for _, name := range []string{CertName, KeyName} {
		if data, err := pemfile.ReadFile(d.in(name)); !errors.Is(err, fs.ErrNotExist) && (err != nil || !strings.Contains(string(record), digest(data))) {
			return d.in(name)
		}
	}
	return ""
}

// record claims the present files and the coming ones, since a kill can leave either.
func (d *Delivery) record(coming ...[]byte) error {
	var digests []byte
	for _, name := range []string{CertName, KeyName} {
		if data, err := pemfile.ReadFile(d.in(name)); err == nil {
			coming = append(coming, data)
		}
	}
	for _, data := range coming {
		digests = fmt.Appendln(digests, digest(data))
	}
	return disk.Writer{}.WriteFile(d.in(recordName), digests, 0o644)
}
