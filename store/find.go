package store

import (
	"crypto/x509"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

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
	folder, folderErr := os.Stat(filepath.Dir(path))
	dir, dirErr := os.Stat(c.Dir)
	return folderErr == nil && dirErr == nil && os.SameFile(folder, dir) &&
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
