package agent

import (
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"strings"
)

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
	// claims lists the names and outputs that no other entry may have.
	claims() []string
	// open takes the entry's locks and ports, and adds its parts to p.
	open(a *Agent, p *parts) error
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
	owners := map[string]string{}
	firstListed := len(entries) - len(c.Certificates) - len(c.Trust)
	for i, entry := range entries {
		err := entry.validate()
		for _, claim := range entry.claims() {
			if owner, taken := owners[claim]; taken && err == nil {
				err = fmt.Errorf("%s already belongs to the entry %q; give each entry its own", claim, owner)
			}
		}
		if err != nil && i >= firstListed {
			return &EntryError{i - firstListed, err}
		} else if err != nil {
			return err
		}
		for _, claim := range entry.claims() {
			owners[claim] = entry.entryName()
		}
	}
	return nil
}

// claimName ignores letter case, as some file systems do.
func claimName(name string) string { return fmt.Sprintf("the name %q", strings.ToLower(name)) }

// claimPath gives each way to write a path one spelling, whether or not it exists yet.
func claimPath(path string) string {
	path, _ = filepath.Abs(path)
	below := filepath.Base(path)
	for dir := filepath.Dir(path); dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if target, err := filepath.EvalSymlinks(dir); err == nil {
			return filepath.Join(target, below)
		}
		below = filepath.Join(filepath.Base(dir), below)
	}
	return path
}
