package store

import (
	"errors"
	"fmt"
	"io/fs"
	"syscall"

	"github.com/certrotor/certrotor/store/internal/format"

	"github.com/certrotor/certrotor/internal/pemfile"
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
			} else if err := s.passOver(err); err != nil {
				return survey{}, err
			}
		}
	}
	var err error
	s.Pending, err = c.readPending()
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		if err := s.passOver(err, c.pendingPath()); err != nil {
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
		return s.passOver(err, path)
	}
	s.Current, s.source = entry, path
	return nil
}

// passOver records err if it is damage, and else returns it. A missing permission or
// an unknown kind of key is no damage: the file may be sound, and a new request would hide the mistake.
func (s *survey) passOver(err error, ours ...string) error {
	if !format.IsDamage(err) && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, syscall.ELOOP) && !errors.Is(err, syscall.EIO) {
		return err
	}
	s.Damage, s.damaged = errors.Join(s.Damage, err), append(s.damaged, ours...)
	return nil
}
