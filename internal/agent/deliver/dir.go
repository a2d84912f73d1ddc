package deliver

import (
	"bytes"
	"cmp"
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
	certName, keyName = "tls.crt", "tls.key"
	dataLink          = "..data"
	lockName          = ".certrotor.lock"
	versionPrefix     = "..certrotor-"
)

func (d *Delivery) in(names ...string) string {
	return filepath.Join(append([]string{d.config.Dir}, names...)...)
}

func (d *Delivery) prepareDir() error {
	if _, err := os.Stat(d.config.Dir); err != nil {
		if err := makeOpenDir(d.config.Dir); err != nil {
			return fmt.Errorf("%w; name a folder that this user can write", err)
		}
	}
	for name, start := range map[string]string{certName: dataLink, keyName: dataLink, dataLink: versionPrefix} {
		if target, err := os.Readlink(d.in(name)); disk.HasSymlinks && !errors.Is(err, fs.ErrNotExist) && !strings.HasPrefix(target, start) {
			return fmt.Errorf("%s was written by something else; move it away, or name another folder", d.in(name))
		}
	}
	if err := d.lock.Hold(); err != nil {
		return fmt.Errorf("%w; give each certificate a folder of its own that this user can write", err)
	}
	return nil
}

// makeOpenDir leaves it to the files' mode who reads them, whatever the umask.
func makeOpenDir(path string) error { return cmp.Or(os.MkdirAll(path, 0o755), os.Chmod(path, 0o755)) }

func (d *Delivery) writeDir(pair *tls.Certificate) error {
	key, err := pemfile.EncodeKey(pair.PrivateKey)
	if err != nil {
		return err
	}
	chain := pemfile.EncodeCertificates(pair.Certificate...)
	if d.holds(certName, chain) && d.holds(keyName, key) {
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
		if err := writer.WriteFile(d.in(version, keyName), key, d.config.Mode); err != nil {
			return err
		}
		return writer.WriteFile(d.in(version, certName), chain, d.config.Mode)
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
	if err := makeOpenDir(d.in(version)); err != nil {
		return err
	}
	if err := fill(version); err != nil {
		return err
	}
	for _, link := range [][2]string{{dataLink, version}, {keyName, filepath.Join(dataLink, keyName)}, {certName, filepath.Join(dataLink, certName)}} {
		if target, _ := os.Readlink(d.in(link[0])); target != link[1] {
			if err := (disk.Writer{}).Symlink(link[1], d.in(link[0])); err != nil {
				return err
			}
		}
	}
	d.config.Logger.Info("wrote "+certName+" and "+keyName, "folder", d.config.Dir)
	return nil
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
