package store

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/store/internal/format"
)

// Read returns what [Files.Load] would, but takes no lock and changes nothing.
// It is safe beside a running writer.
func Read(config Config) (State, error) {
	if err := config.validate(); err != nil {
		return State{}, err
	}
	found, err := config.survey(true)
	return found.State, err
}

// A survey is the State of a folder, with what a writer needs to repair it.
type survey struct {
	State
	// link is the current file, or what stands in for it.
	link string
	// source is the file that Current came from, and damaged are the store's files that were passed over.
	source  string
	damaged []string
	// fulfilled means that the pending key on disk is Current's own.
	fulfilled bool
}

// survey follows the kubelet's load order, and falls back to older generations
// only from a damaged file: deleting the current file asks for a new certificate.
func (c Config) survey(withOtherPairs bool) (survey, error) {
	s := survey{link: c.CurrentPath()}
	if !exists(s.link) {
		s.link = c.updatedPath()
	}
	if exists(s.link) {
		if err := c.loadLinked(&s); err != nil {
			return survey{}, err
		}
	}
	for _, files := range [][2]string{{c.CertFile, c.KeyFile}, {c.path(certSuffix), c.path(keySuffix)}} {
		if withOtherPairs && s.Current == nil && files[0] != "" && exists(files[0]) && exists(files[1]) {
			pair, err := pemfile.LoadPair(files[0], files[1])
			if err == nil {
				s.Current, s.source = &Entry{Pair: pair}, files[0]
			} else if err := s.skipCorrupt(err); err != nil {
				return survey{}, err
			}
		}
	}
	var err error
	s.Pending, err = c.readPending()
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		if err := s.skipCorrupt(err, c.pendingPath()); err != nil {
			return survey{}, err
		}
	}
	// A kill can fall between saving a certificate and removing its pending key.
	if s.Pending != nil && s.Current != nil && pemfile.SameKey(s.Current.Pair.Leaf.PublicKey, s.Pending.Key.Public()) {
		s.Pending, s.fulfilled = nil, true
	}
	return s, nil
}

func (c Config) loadLinked(s *survey) error {
	first := c.resolve(s.link)
	if err := s.try(c, first); err != nil || s.Current != nil {
		return err
	}
	dates, err := c.generations()
	for _, date := range dates {
		if path := c.generationPath(date); path != first && err == nil && s.Current == nil {
			err = s.try(c, path)
		}
	}
	return err
}

func (s *survey) try(c Config, path string) error {
	entry, err := c.readEntry(path)
	if errors.Is(err, fs.ErrNotExist) {
		err = fmt.Errorf("%s leads to no file: %w", path, fs.ErrNotExist)
	}
	if err != nil {
		return s.skipCorrupt(err, path)
	}
	s.Current, s.source = entry, path
	return nil
}

// skipCorrupt records err if it is damage, and else returns it. A missing permission or
// an unknown kind of key is no damage: the file may be sound, and a new request would hide the mistake.
func (s *survey) skipCorrupt(err error, ours ...string) error {
	if !format.IsDamage(err) && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, syscall.ELOOP) && !errors.Is(err, syscall.EIO) {
		return err
	}
	s.Damage, s.damaged = errors.Join(s.Damage, err), append(s.damaged, ours...)
	return nil
}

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
