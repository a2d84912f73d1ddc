package deliver

import (
	"bytes"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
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
	versionPrefix     = "..certrotor-"
)

func (d *Delivery) in(names ...string) string {
	return filepath.Join(append([]string{d.config.Dir}, names...)...)
}

func (d *Delivery) prepareDir() error {
	if err := disk.MkdirAll(d.config.Dir); err != nil {
		return fmt.Errorf("%w; name a folder that this user can write", err)
	}
	for name, start := range map[string]string{CertName: dataLink, KeyName: dataLink, dataLink: versionPrefix} {
		if target, err := os.Readlink(d.in(name)); disk.HasSymlinks && !errors.Is(err, fs.ErrNotExist) && !strings.HasPrefix(target, start) {
			return fmt.Errorf("%s was written by something else; move it away, or name another folder", d.in(name))
		}
	}
	if err := d.lock.Hold(); err != nil {
		return fmt.Errorf("%w; give each certificate a folder of its own that this user can write", err)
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
	if err := d.prepareDir(); err != nil {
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
	return d.switchVersion(writeBoth)
}

func (d *Delivery) switchVersion(fill func(version string) error) error {
	previous, _ := os.Readlink(d.in(dataLink))
	// The previous version stays for a reader that has just followed the link.
	defer d.removeVersionsBut(previous)
	version := versionPrefix + rand.Text()[:10]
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
	for _, name := range []string{dataLink, CertName, KeyName} {
		disk.RemoveLeftovers(d.in(name))
	}
}

func (d *Delivery) removeVersionsBut(previous string) {
	current, _ := os.Readlink(d.in(dataLink))
	entries, _ := os.ReadDir(d.config.Dir)
	for _, entry := range entries {
		if name := entry.Name(); strings.HasPrefix(name, versionPrefix) && name != current && name != previous {
			_ = os.RemoveAll(d.in(name))
		}
	}
}

func (d *Delivery) holds(name string, want []byte) bool {
	data, _ := pemfile.ReadFile(d.in(name))
	info, err := os.Stat(d.in(name))
	return err == nil && bytes.Equal(data, want) && hasAccess(info, d.config.Mode, d.config.Group)
}
