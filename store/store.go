// Package store keeps a certificate, its key, and the key of a pending request.
//
// [Files] uses the kubelet's layout, so the kubelet and certrotor each carry on
// from the other's folder. [Memory] keeps nothing past the process.
//
// # Loading
//
// The first usable one of these becomes the current file:
//
//  1. PREFIX-current.pem, or the kubelet's PREFIX-updated.pem if that is missing. It may be a plain file.
//  2. If that is damaged, the newest good generation. A missing file does not fall back to one.
//  3. Config.CertFile with Config.KeyFile.
//  4. PREFIX.crt with PREFIX.key.
//
// A file that this user may not read, or whose key is of an unknown kind, is an error and not damage. It stays as it is.
//
// # Writing
//
// The generation is written first and the link second, each flushed and renamed. A kill or a full disk
// therefore leaves the old pair or the new one. Read PREFIX-current.pem once for both the chain and the key.
// Kubernetes' servers follow a link again only when its old file goes, so each write replaces that file with a copy.
//
// docs/formats.md has the format.
package store

import (
	"crypto"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/keys"
	"github.com/certrotor/certrotor/store/internal/format"
)

var (
	// ErrLocked is what [Open] wraps when another process keeps the certificate.
	ErrLocked = errors.New("another process already keeps the certificate")
	// ErrConflict is what a store that replicas share wraps when it has changed
	// since its last Load. A manager then loads it, and decides again.
	ErrConflict = errors.New("it has changed since it was read")
)

// State is what a store holds.
type State struct {
	// Current and Pending are nil if there is none.
	Current *Entry
	Pending *Pending
	// Damage describes files that could not be used and were passed over.
	Damage error
}

// An Entry is a certificate with its key, and how it came about.
type Entry struct {
	// Pair has its Leaf set.
	Pair *tls.Certificate
	// Received is when the certificate arrived. It is zero, like the fields
	// below, for a certificate that another program stored.
	Received time.Time
	// Signer and Requested are who was asked and for which names. They tell a
	// name that the signer added from one that is no longer wanted.
	Signer    string
	Requested []string
	// GainedNoTime means that it ends when the certificate before it did.
	GainedNoTime bool
}

// ErrForeign is from a store that holds someone else's certificate or key, and does not replace it.
var ErrForeign = errors.New("it holds a certificate or key that certrotor did not put there")

// Pending is a request that has no certificate yet.
type Pending struct {
	Key crypto.Signer
	// Name is the name of the CertificateSigningRequest.
	Name  string
	Since time.Time
	// LifetimeLimit, unless zero, is an approver's limit that the request keeps to.
	LifetimeLimit time.Duration
}

// Memory is a store in memory. The zero Memory is empty, and safe for concurrent use.
type Memory struct {
	mu    sync.Mutex
	state State
}

// Load returns what was last saved.
func (m *Memory) Load() (State, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.state, nil
}

// Save replaces the current certificate.
func (m *Memory) Save(entry Entry) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.state.Current = &entry
	return nil
}

// SavePending replaces the pending request. Nil removes it.
func (m *Memory) SavePending(pending *Pending) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.state.Pending = pending
	return nil
}

// Each file's name is the prefix and one of these.
const (
	currentSuffix    = "-current.pem"
	updatedSuffix    = "-updated.pem"
	generationSuffix = "-2006-01-02-15-04-05.pem"
	pendingSuffix    = "-pending.key"
	certSuffix       = ".crt"
	keySuffix        = ".key"
)

// Config names one certificate's files.
type Config struct {
	Dir string
	// Prefix starts each file's name, as in kubelet-server-current.pem.
	Prefix string
	// CertFile and KeyFile name a pair to start from when there is no current file. They are never changed.
	CertFile, KeyFile string
	// Keep is the number of generations to keep, the current one included. Zero means three.
	Keep int
	// Keys encodes and decodes keys that are not plain ones. Give it the manager's Config.Keys.
	Keys keys.Provider
}

func (c Config) validate() error {
	switch {
	case c.Dir == "":
		return errors.New("the store needs a folder")
	case (c.CertFile == "") != (c.KeyFile == ""):
		return errors.New("name both a certificate file and a key file, or neither")
	case c.Keep < 0:
		return fmt.Errorf("cannot keep %d generations; keep at least 1", c.Keep)
	}
	return disk.CheckPrefix(c.Prefix)
}

// CurrentPath is the file that other programs read: the chain, then the key.
func (c Config) CurrentPath() string { return c.path(currentSuffix) }

func (c Config) pendingPath() string { return c.path(pendingSuffix) }

func (c Config) lockPath() string { return filepath.Join(c.Dir, "."+c.Prefix+".lock") }

// updatedPath is a link that the kubelet leaves when its update is interrupted.
func (c Config) updatedPath() string { return c.path(updatedSuffix) }

func (c Config) path(suffix string) string { return filepath.Join(c.Dir, c.Prefix+suffix) }

func (c Config) generationPath(date time.Time) string { return c.path(date.Format(generationSuffix)) }

// generationDate reports whether name is exactly that of a generation.
func (c Config) generationDate(name string) (time.Time, bool) {
	suffix, ours := strings.CutPrefix(name, c.Prefix)
	date, err := time.Parse(generationSuffix, suffix)
	return date, ours && err == nil && date.Format(generationSuffix) == suffix
}

// generations returns the dates of the generations, newest first.
func (c Config) generations() ([]time.Time, error) {
	entries, err := os.ReadDir(c.Dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return c.generationsAmong(entries), err
}

func (c Config) generationsAmong(entries []os.DirEntry) (dates []time.Time) {
	find := func(name string) int {
		i, _ := slices.BinarySearchFunc(entries, name, func(entry os.DirEntry, name string) int { return strings.Compare(entry.Name(), name) })
		return i
	}
	// A generation's name goes on with a dash and a digit.
	for _, entry := range slices.Backward(entries[find(c.Prefix+"-0"):find(c.Prefix+"-:")]) {
		if date, ok := c.generationDate(entry.Name()); ok && entry.Type().IsRegular() {
			dates = append(dates, date)
		}
	}
	return dates
}

// resolve returns the generation in Dir that a link names, or else path itself.
// The kubelet's links are absolute, and lead nowhere under another mount path.
func (c Config) resolve(path string) string {
	target, _ := os.Readlink(path)
	if _, ok := c.generationDate(filepath.Base(target)); ok {
		if local := filepath.Join(c.Dir, filepath.Base(target)); exists(local) {
			return local
		}
	}
	return path
}

// exists is true for a dangling link too, and when in doubt.
func exists(path string) bool {
	_, err := os.Lstat(path)
	return !errors.Is(err, fs.ErrNotExist)
}

// Find returns the certificates and pending requests in dir, in order of prefix.
func Find(dir string) ([]Config, error) {
	entries, err := os.ReadDir(dir)
	var found []Config
	for _, entry := range entries {
		for _, suffix := range []string{currentSuffix, updatedSuffix, pendingSuffix} {
			prefix, ok := strings.CutSuffix(entry.Name(), suffix)
			if config := (Config{Dir: dir, Prefix: prefix}); ok && config.validate() == nil {
				found = append(found, config)
			}
		}
	}
	slices.SortFunc(found, func(a, b Config) int { return strings.Compare(a.Prefix, b.Prefix) })
	return slices.Compact(found), err
}

// Named returns the Config whose [Config.CurrentPath] is path, if there is one.
func Named(path string) (Config, bool) {
	prefix, ok := strings.CutSuffix(filepath.Base(path), currentSuffix)
	return Config{Dir: filepath.Dir(path), Prefix: prefix}, ok
}

// Holds reports whether path is a file that the store loads its certificate
// from. Of those, only the current file follows a rotation.
func (c Config) Holds(path string) bool {
	name := filepath.Base(path)
	_, isGeneration := c.generationDate(name)
	suffix, ours := strings.CutPrefix(name, c.Prefix)
	return disk.SamePath(filepath.Dir(path), c.Dir) &&
		(isGeneration || ours && slices.Contains([]string{currentSuffix, updatedSuffix, certSuffix, keySuffix}, suffix))
}

// Generations returns the leaf of each kept generation that can be read, newest first.
func Generations(config Config) (leaves []*x509.Certificate) {
	dates, _ := config.generations()
	for _, date := range dates {
		if entry, err := config.readEntry(config.generationPath(date)); err == nil {
			leaves = append(leaves, entry.Pair.Leaf)
		}
	}
	return leaves
}

// encodeEntry puts the note before the key, so that a file that is cut short cannot lose the note and still load.
func (c Config) encodeEntry(entry Entry) ([]byte, error) {
	chain, key, pairErr := format.EncodePair(c.Keys, entry.Pair)
	note, noteErr := format.Note{Received: entry.Received, Signer: entry.Signer, Requested: entry.Requested, GainedNoTime: entry.GainedNoTime}.Line()
	return slices.Concat(chain, note, key), errors.Join(pairErr, noteErr)
}

func (c Config) readEntry(path string) (*Entry, error) {
	contents, err := pemfile.LoadWith(c.Keys, path)
	if err != nil {
		return nil, err
	}
	pair, err := contents.Pair()
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	note := format.FindNote(contents.Text...)
	return &Entry{Pair: pair, Received: note.Received, Signer: note.Signer, Requested: note.Requested, GainedNoTime: note.GainedNoTime}, nil
}

func (c Config) readPending() (*Pending, error) {
	data, err := pemfile.ReadFile(c.pendingPath())
	if err != nil {
		return nil, err
	}
	key, note, err := format.DecodePending(c.Keys, data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", c.pendingPath(), err)
	}
	return &Pending{Key: key, Name: note.Request, Since: note.Since, LifetimeLimit: note.LifetimeLimit}, nil
}
