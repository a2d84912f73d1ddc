package deliver

import (
	"bytes"
	"cmp"
	"crypto"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"os/user"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/pemfile"
)

// The folder is laid out as a mounted Secret is: each name is a link through
// dataLink, so one rename switches them together.
const (
	dataLink      = "..data"
	lockName      = ".certrotor.lock"
	recordName    = ".certrotor.written"
	manifestName  = ".certrotor.manifest"
	versionPrefix = "..certrotor-"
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

// A manifest stands beside the files. It shows that they are current, though some differ at each encoding, or cannot be read back.
type manifest struct {
	// Content and Files are digests.
	Content string            `json:"content"`
	Files   map[string]string `json:"files"`
}

func (d *Delivery) readManifest() (m manifest) {
	path := d.in(dataLink, manifestName)
	if !disk.HasSymlinks {
		path = d.in(manifestName)
	}
	data, _ := pemfile.ReadFile(path)
	_ = json.Unmarshal(data, &m)
	return m
}

func (d *Delivery) modeOf(name string) fs.FileMode {
	if hasKey(name) {
		return d.config.Mode
	}
	return 0o644
}

// storedCAs returns the ca.crt of an earlier run, or nil.
func (d *Delivery) storedCAs() []byte {
	if data, err := pemfile.ReadFile(d.in(CAName)); err == nil && digest(data) == d.readManifest().Files[CAName] {
		return data
	}
	return nil
}

func (d *Delivery) holds(contentDigest string) bool {
	m, names := d.readManifest(), d.config.Names()
	return m.Content == contentDigest && len(m.Files) == len(names) && !slices.ContainsFunc(names, func(name string) bool {
		data, readErr := pemfile.ReadFile(d.in(name))
		info, err := os.Stat(d.in(name))
		isGivenAway := d.config.Owner != nil && errors.Is(readErr, fs.ErrPermission) && m.Files[name] != ""
		return err != nil || !isGivenAway && digest(data) != m.Files[name] || !hasAccess(info, d.modeOf(name), d.config.Owner, d.config.Group)
	})
}

func (d *Delivery) writeDir(c *content) error {
	key, err := pemfile.EncodeKey(c.pair.PrivateKey)
	if err != nil {
		return err
	}
	m, files := manifest{c.digest(key), map[string]string{}}, map[string][]byte{}
	if d.holds(m.Content) {
		return nil
	}
	for _, name := range d.config.Names() {
		if files[name], err = c.encode(name, key); err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		m.Files[name] = digest(files[name])
	}
	if err := d.prepareDir(slices.Collect(maps.Values(files))...); err != nil {
		return err
	}
	if d.config.Marker != "" && !d.lacksOnlyManifest(files) {
		// Whatever the hooks did, they did with other files.
		_ = disk.Writer{}.Remove(d.config.Marker)
	}
	defer d.removeUnwanted(d.readManifest())
	fill := func(version string) error {
		for _, name := range d.config.Names() {
			if err := d.writeFile(version, name, files[name], false); err != nil {
				return err
			}
		}
		data, _ := json.Marshal(m)
		return disk.Writer{}.WriteFile(d.in(version, manifestName), data, 0o644)
	}
	if !disk.HasSymlinks {
		return fill("")
	}
	return d.switchVersion(versionPrefix+rand.Text()[:10]+"-"+digest(key), fill)
}

// lacksOnlyManifest is true for a folder that an earlier release has left with the same files.
func (d *Delivery) lacksOnlyManifest(files map[string][]byte) bool {
	return d.readManifest().Content == "" && !slices.ContainsFunc(d.config.Names(), func(name string) bool {
		data, _ := pemfile.ReadFile(d.in(name))
		return !bytes.Equal(data, files[name])
	})
}

func (d *Delivery) writeFile(version, name string, data []byte, volatile bool) error {
	err := disk.Writer{Owner: d.config.Owner, Group: d.config.Group, Volatile: volatile}.WriteFile(d.in(version, name), data, d.modeOf(name))
	if errors.Is(err, syscall.EPERM) && d.config.Owner != nil {
		return fmt.Errorf("%w; giving files to an owner takes root, or CAP_CHOWN as in docs/signer.md", err)
	}
	return err
}

// removeUnwanted removes the files of an earlier configuration, once they are no part of the present version.
func (d *Delivery) removeUnwanted(earlier manifest) {
	now := d.readManifest()
	for _, name := range allNames() {
		if earlier.Files[name] == "" || now.Files[name] != "" {
			continue
		}
		if data, err := pemfile.ReadFile(d.in(name)); errors.Is(err, fs.ErrNotExist) || digest(data) == earlier.Files[name] {
			_ = os.Remove(d.in(name))
		}
	}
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
	links := [][2]string{{dataLink, version}}
	for _, name := range d.config.Names() {
		links = append(links, [2]string{name, filepath.Join(dataLink, name)})
	}
	for _, link := range links {
		if target, _ := os.Readlink(d.in(link[0])); target != link[1] {
			if err := (disk.Writer{}).Symlink(link[1], d.in(link[0])); err != nil {
				return err
			}
		}
	}
	d.retire(previous)
	d.config.Logger.Info("wrote the files", "folder", d.config.Dir)
	return nil
}

// retire replaces a version's files with copies. Kubernetes' servers watch the
// file that a path led to, and follow the path again only when that file goes.
func (d *Delivery) retire(version string) {
	if version == "" {
		return
	}
	for _, name := range d.config.Names() {
		data, err := os.ReadFile(d.in(version, name))
		if err == nil {
			err = d.writeFile(version, name, data, true)
		}
		// A key that belongs to another owner stays as it is.
		if err != nil && !errors.Is(err, fs.ErrPermission) {
			_ = os.Remove(d.in(version, name))
		}
	}
}

// removeLeftovers finishes the work of a writer that was killed.
func (d *Delivery) removeLeftovers() {
	d.removeVersionsBut("")
	for _, name := range append(allNames(), dataLink, recordName, manifestName) {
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
	ours := append(allNames(), manifestName)
	for _, name := range ours {
		if name != KeyName || !d.hasForeignKey(version) {
			_ = os.Remove(d.in(version, name))
		}
	}
	disk.RemoveLeftoversIn(d.in(version), func(intended string) bool { return slices.Contains(ours, intended) })
	_ = os.Remove(d.in(version))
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
	for _, name := range d.config.Names() {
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
	// An earlier release kept its two files here, and no record.
	predatesRecord := errors.Is(err, fs.ErrNotExist) && disk.Exists(d.in(lockName))
	for _, name := range d.config.Names() {
		if predatesRecord && (name == CertName || name == KeyName) {
			continue
		}
		if data, err := pemfile.ReadFile(d.in(name)); !errors.Is(err, fs.ErrNotExist) && (err != nil || !strings.Contains(string(record), digest(data))) {
			return d.in(name)
		}
	}
	return ""
}

// record claims the present files and the coming ones, since a kill can leave either.
func (d *Delivery) record(coming ...[]byte) error {
	var digests []byte
	for _, name := range d.config.Names() {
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
	if group, err := user.LookupGroup(name); err == nil {
		name = group.Gid
	}
	return parseID("group", name)
}

// UserID is [GroupID] for a [Config.Owner].
func UserID(name string) (*int, error) {
	if name == "" {
		return nil, nil
	}
	if owner, err := user.Lookup(name); err == nil {
		name = owner.Uid
	}
	return parseID("user", name)
}

func parseID(kind, text string) (*int, error) {
	if runtime.GOOS == "windows" {
		return nil, fmt.Errorf("files cannot be given to a %s on Windows; set the folder's ACL, and use the mode 0644", kind)
	}
	id, err := strconv.ParseUint(text, 10, 31)
	if err != nil {
		return nil, fmt.Errorf("there is no %s %q; give its name or number", kind, text)
	}
	return new(int(id)), nil
}
