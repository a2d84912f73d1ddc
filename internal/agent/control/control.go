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

// Follow returns where the agent keeps the certificate, which may be in another folder.
func Follow(files store.Config) store.Config {
	if report := ReadReport(files); report != nil && report.Kind == Redirect {
		files.Dir = report.Dir
	}
	return files
}

// Find returns the certificates that dir holds, and every entry of the agents that run there.
// If none runs, it returns the entries that they had. It touches no other folder: see [Follow].
func Find(dir string) ([]store.Config, error) {
	stored, findErr := store.Find(dir)
	entries, err := os.ReadDir(dir)
	var running, reported []store.Config
	for _, entry := range entries {
		name, hidden := strings.CutPrefix(entry.Name(), ".")
		if prefix, isLock := strings.CutSuffix(name, aliveSuffix); hidden && isLock && prefix != "" && Running(store.Config{Dir: dir, Prefix: prefix}) {
			running = append(running, store.Config{Dir: dir, Prefix: prefix})
		} else if prefix, isReport := strings.CutSuffix(name, reportSuffix); hidden && isReport && prefix != "" {
			reported = append(reported, store.Config{Dir: dir, Prefix: prefix})
		}
	}
	found := slices.Concat(running, stored)
	if len(running) == 0 {
		found = append(found, reported...)
	}
	slices.SortStableFunc(found, func(a, b store.Config) int { return strings.Compare(a.Prefix, b.Prefix) })
	return slices.CompactFunc(found, func(a, b store.Config) bool { return a.Prefix == b.Prefix }), cmp.Or(findErr, err)
}
