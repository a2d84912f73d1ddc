package agent

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"strings"
	"time"
)

// MaxEntries is the most that one Agent keeps. Each holds two or three files open.
const MaxEntries = 5000

// Config lists what a host needs. It must have at least one entry: a Node, a
// KeyPair, a Certificate or a Trust.
type Config struct {
	// Dir is the folder of each entry that names none. The commands status and
	// renew find every entry through it.
	Dir string

	Node         *Node
	KeyPair      *KeyPair
	Certificates []Certificate
	Trust        []Trust

	// Logger is slog.Default() if nil.
	Logger *slog.Logger
}

// An EntryError is a mistake in one of a [Config]'s Certificates or Trust.
type EntryError struct {
	// Index counts through Certificates, and then on through Trust.
	Index int
	Err   error
}

func (e *EntryError) Error() string { return e.Err.Error() }
func (e *EntryError) Unwrap() error { return e.Err }

// An entryConfig is a Node, a KeyPair, a Certificate or a Trust, with its defaults filled in.
type entryConfig interface {
	entryName() string
	validate() error
	// claims lists the names and outputs that no other entry may have. It spells each file's name with claimPath.
	claims(claimPath func(string) string) []string
	// open takes the entry's locks and ports, and adds its parts to in.
	open(in *instance) error
}

// isMain reports whether an entry is one that the Agent cannot do without.
func isMain(config entryConfig) bool {
	switch config.(type) {
	case Node, KeyPair:
		return true
	}
	return false
}

// entries returns the node first, since the others may need it.
func (c Config) entries() (all []entryConfig) {
	if c.Node != nil {
		all = append(all, c.Node.withDefaults(c))
	}
	if c.KeyPair != nil {
		all = append(all, *c.KeyPair)
	}
	for _, certificate := range c.Certificates {
		all = append(all, certificate.withDefaults(c))
	}
	for i, trust := range c.Trust {
		all = append(all, trust.withDefaults(c, i))
	}
	return all
}

// Validate reports the first mistake that shows without a write or a connection.
func (c Config) Validate() error {
	entries := c.entries()
	if len(entries) == 0 {
		return errors.New("there is nothing to keep: no node, certificate or CA bundle")
	}
	if len(entries) > MaxEntries {
		return fmt.Errorf("there are %d entries, and the limit is %d; run several agents", len(entries), MaxEntries)
	}
	owners, paths := map[string]string{}, pathResolver{dirs: map[string]string{}}
	firstListed := len(entries) - len(c.Certificates) - len(c.Trust)
	for i, entry := range entries {
		claims, err := entry.claims(paths.resolve), entry.validate()
		for _, claim := range claims {
			if owner, taken := owners[claim]; taken && err == nil {
				err = fmt.Errorf("%s already belongs to the entry %q; give each entry its own", claim, owner)
			}
		}
		if err != nil && i >= firstListed {
			return &EntryError{i - firstListed, err}
		} else if err != nil {
			return err
		}
		for _, claim := range claims {
			owners[claim] = entry.entryName()
		}
	}
	return nil
}

// claimName ignores letter case, as some file systems do.
func claimName(name string) string { return fmt.Sprintf("the name %q", strings.ToLower(name)) }

// A pathResolver gives each way to write a path one spelling, whether or not it exists yet.
// Once a disk has hung, it follows no further links.
type pathResolver struct {
	dirs map[string]string
	hung bool
}

func (r *pathResolver) resolve(path string) string {
	path, _ = filepath.Abs(path)
	dir := filepath.Dir(path)
	if r.dirs[dir] == "" && !r.hung {
		resolved := make(chan string, 1)
		go func() { resolved <- followLinks(dir) }()
		select {
		case r.dirs[dir] = <-resolved:
		case <-time.After(time.Second):
			r.hung = true
		}
	}
	return filepath.Join(cmp.Or(r.dirs[dir], dir), filepath.Base(path))
}

func followLinks(path string) string {
	target, err := filepath.EvalSymlinks(path)
	if parent := filepath.Dir(path); err != nil && parent != path {
		return filepath.Join(followLinks(parent), filepath.Base(path))
	}
	return cmp.Or(target, path)
}
