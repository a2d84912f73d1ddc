package deliver

import (
	"bytes"
	"cmp"
	"crypto"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/user"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/pemfile"
)

// The folder is laid out as a mounted Secret is: both names are links through
// dataLink, so one rename switches them together.
const (
	CertName, KeyName = "tls.crt", "tls.key"
	dataLink          = "..data"
	lockName          = ".certrotor.lock"
	recordName        = ".certrotor.written"
	versionPrefix     = "..certrotor-"
)

func (d *Delivery) in(names ...string) string {
	return filepath.Join(append([]string{d.config.Dir}, names...)...)
}

// prepareDir makes sure that the folder is ours to write the coming files in.
func (d *Delivery) prepareDir(coming ...[]byte) error {
	if err := disk.MkdirAll(d.config.Dir); err != nil {
		return fmt.Errorf("%w; name a folder that this user can write", err)
	}
	if err := cmp.Or(disk.CheckFolder(d.config.Dir), d.refuseForeign()); err != nil {
		return err
	}
	if err := d.lock.Hold(); err != nil {
		return fmt.Errorf("%w; give each certificate a folder of its own that this user can write", err)
	}
	if !disk.HasSymlinks {
		return d.record(coming...)
	}
	return nil
}

func (d *Delivery) writeDir(pair *tls.Certificate) error {
	key, err := pemfile.EncodeKey(pair.PrivateKey)
	if err != nil {
		return err
	}
	chain := pemfile.EncodeCertificates(pair.Certificate...)
	if d.holds(CertName, chain) && d.holds(KeyName, key) {
		return nil
	}
	if err := d.prepareDir(chain, key); err != nil {
		return err
	}
	if d.config.Marker != "" {
		// Whatever the hooks did, they did with other files.
		_ = disk.Writer{}.Remove(d.config.Marker)
	}
	writeBoth := func(version string) error {
		writer := disk.Writer{Group: d.config.Group}
		if err := writer.WriteFile(d.in(version, KeyName), key, d.config.Mode); err != nil {
			return err
		}
		return writer.WriteFile(d.in(version, CertName), chain, d.config.Mode)
	}
	if !disk.HasSymlinks {
		return writeBoth("")
	}
	return d.switchVersion(versionPrefix+rand.Text()[:10]+"-"+digest(key), writeBoth)
}

func (d *Delivery) switchVersion(version string, fill func(version string) error) error {
	previous, _ := os.Readlink(d.in(dataLink))
	// The previous version stays for a reader that has just followed the link.
	defer d.removeVersionsBut(previous)
	if err := disk.MkdirAll(d.in(version)); err != nil {
		return err
	}
	if err := fill(version); err != nil {
		return err
	}
	for _, link := range [][2]string{{dataLink, version}, {KeyName, filepath.Join(dataLink, KeyName)}, {CertName, filepath.Join(dataLink, CertName)}} {
		if target, _ := os.Readlink(d.in(link[0])); target != link[1] {
			if err := (disk.Writer{}).Symlink(link[1], d.in(link[0])); err != nil {
				return err
			}
		}
	}
	d.retire(previous)
	d.config.Logger.Info("wrote "+CertName+" and "+KeyName, "folder", d.config.Dir)
	return nil
}

// retire replaces a version's files with copies. Kubernetes' servers watch the
// file that a path led to, and follow the path again only when that file goes.
func (d *Delivery) retire(version string) {
	if version == "" {
		return
	}
	for _, name := range []string{KeyName, CertName} {
		data, err := os.ReadFile(d.in(version, name))
		if err == nil {
			err = disk.Writer{Group: d.config.Group, Volatile: true}.WriteFile(d.in(version, name), data, d.config.Mode)
		}
		if err != nil {
			_ = os.Remove(d.in(version, name))
		}
	}
}

// removeLeftovers finishes the work of a writer that was killed.
func (d *Delivery) removeLeftovers() {
	d.removeVersionsBut("")
	for _, name := range []string{dataLink, CertName, KeyName, recordName} {
		disk.RemoveLeftovers(d.in(name))
	}
}

func (d *Delivery) removeVersionsBut(previous string) {
	current, _ := os.Readlink(d.in(dataLink))
	entries, _ := os.ReadDir(d.config.Dir)
	for _, entry := range entries {
		if name := entry.Name(); entry.IsDir() && versionName.MatchString(name) && name != current && name != previous {
			d.removeVersion(name)
		}
	}
}

// removeVersion leaves the folder if something else has put a file in it.
func (d *Delivery) removeVersion(version string) {
	if !d.hasForeignKey(version) {
		_ = os.Remove(d.in(version, KeyName))
	}
	_ = os.Remove(d.in(version, CertName))
	disk.RemoveLeftoversIn(d.in(version), func(intended string) bool { return intended == KeyName || intended == CertName })
	_ = os.Remove(d.in(version))
}

func (d *Delivery) holds(name string, want []byte) bool {
	data, _ := pemfile.ReadFile(d.in(name))
	info, err := os.Stat(d.in(name))
	return err == nil && bytes.Equal(data, want) && hasAccess(info, d.config.Mode, d.config.Group)
}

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

// GroupID turns a group's name or number into a [Config.Group]. An empty name gives nil.
func GroupID(name string) (*int, error) {
	if name == "" {
		return nil, nil
	}
	if runtime.GOOS == "windows" {
		return nil, errors.New("files have no group on Windows; set the folder's ACL, and use the mode 0644")
	}
	if group, err := user.LookupGroup(name); err == nil {
		name = group.Gid
	}
	id, err := strconv.ParseUint(name, 10, 31)
	if err != nil {
		return nil, fmt.Errorf("there is no group %q; give its name or number", name)
	}
	return new(int(id)), nil
}
