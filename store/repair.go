package store

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/certrotor/certrotor/internal/pemfile"
)

// Load returns the current file, else the pair that the Config names, else
// PREFIX.crt with PREFIX.key. Those two count only until a certificate was loaded or saved,
// since they would then be a step back. A damaged current file gives way to the newest
// good generation and is set aside. Whatever Load returns becomes the current file.
//
// A repair that fails is part of [State.Damage], and no error.
func (f *Files) Load() (State, error) {
	var found survey
	err := f.write(func() (err error) {
		if found, err = f.config.survey(!f.held); err != nil {
			return err
		}
		for _, path := range found.damaged {
			found.Damage = errors.Join(found.Damage, f.setAside(path, found.Current != nil))
		}
		if found.Current != nil {
			f.held = true
			found.Damage = errors.Join(found.Damage, f.restoreCurrent(found))
		} else if _, err := os.Stat(found.link); errors.Is(err, fs.ErrNotExist) && exists(found.link) {
			_ = f.disk.Remove(found.link) // Its file was set aside.
		}
		if found.fulfilled {
			_ = f.disk.Remove(f.config.pendingPath())
		}
		return nil
	})
	return found.State, err
}

func (f *Files) setAside(path string, replaceable bool) error {
	aside := path + ".damaged"
	for n := 2; exists(aside) && n < 1000; n++ {
		aside = fmt.Sprint(path, ".damaged-", n)
	}
	// A current file stays until it is replaced. Were it missing after a kill,
	// the next start would not look for the good generation.
	if replaceable && path == f.config.CurrentPath() {
		if err := f.disk.Link(path, aside); err == nil {
			return nil
		}
	}
	return f.disk.Rename(path, aside)
}

func (f *Files) restoreCurrent(found survey) error {
	current := f.config.CurrentPath()
	target, _ := os.Readlink(current)
	if found.source == current || target == filepath.Base(found.source) {
		return nil
	}
	if date, ok := f.config.generationDate(filepath.Base(found.source)); !ok || found.source != f.config.generationPath(date) {
		return f.save(*found.Current)
	}
	data, err := pemfile.ReadFile(found.source)
	if err != nil {
		return err
	}
	return f.makeCurrent(found.source, data)
}
