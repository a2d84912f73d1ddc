// Package control lets commands see and steer a running agent, through hidden
// files beside each certificate. Whoever may write the folder may steer it.
package control

import (
	"cmp"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gofrs/flock"

	"github.com/certrotor/certrotor/store"
)

const (
	reportSuffix = "-status.json"
	// aliveSuffix is a lock apart from the store's, so that a look at it never refuses a starting agent.
	aliveSuffix     = "-alive"
	renewSuffix     = "-renew"
	deliveredSuffix = "-delivered"
)

func path(files store.Config, suffix string) string {
	return filepath.Join(files.Dir, "."+files.Prefix+suffix)
}

// DeliveredPath is the file that marks the last certificate whose hooks succeeded.
func DeliveredPath(files store.Config) string { return path(files, deliveredSuffix) }

// Running reports whether an agent keeps the entry now.
func Running(files store.Config) bool {
	lock := flock.New(path(files, aliveSuffix), flock.SetFlag(os.O_RDONLY))
	defer func() { _ = lock.Close() }()
	free, err := lock.TryRLock()
	return err == nil && !free
}

// Follow returns where a running agent keeps the certificate, which may be in another folder.
func Follow(files store.Config) store.Config {
	if report := ReadReport(files); report != nil && report.Kind == Redirect && Running(files) {
		files.Dir = report.Dir
	}
	return files
}

// Find returns the certificates that dir holds, and every entry of the agents that run there.
// It touches no other folder: see [Follow].
func Find(dir string) ([]store.Config, error) {
	found, findErr := store.Find(dir)
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		name, hidden := strings.CutPrefix(entry.Name(), ".")
		prefix, isLock := strings.CutSuffix(name, aliveSuffix)
		files := store.Config{Dir: dir, Prefix: prefix}
		if !hidden || !isLock || prefix == "" || !Running(files) {
			continue
		}
		found = slices.DeleteFunc(found, func(other store.Config) bool { return other.Prefix == prefix })
		found = append(found, files)
	}
	slices.SortFunc(found, func(a, b store.Config) int { return strings.Compare(a.Prefix, b.Prefix) })
	return found, cmp.Or(findErr, err)
}
