// Package control lets commands see and steer a running agent, through hidden
// files beside each certificate. Whoever may write the folder may steer it.
package control

import (
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/gofrs/flock"

	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/store"
)

const (
	reportSuffix = "-status.json"
	// aliveSuffix is a lock apart from the store's, so that a look at it never refuses a starting agent.
	aliveSuffix = "-alive"
	renewSuffix = "-renew"
)

func path(files store.Config, suffix string) string {
	return filepath.Join(files.Dir, "."+files.Prefix+suffix)
}

// DeliveredPath is the file that marks the last certificate whose hooks succeeded.
func DeliveredPath(files store.Config) string { return path(files, "-delivered") }

// A Report is what an agent last said about a certificate. It stays when the agent stops.
type Report struct {
	State  manager.State  `json:"state"`
	Reason manager.Reason `json:"reason,omitempty"`
	// Summary is the state in one sentence, and Problem is what else is wrong.
	Summary string `json:"summary"`
	Problem string `json:"problem,omitempty"`
	// Refusals counts the requests that ended without a usable certificate.
	Refusals  int       `json:"refusals"`
	Threshold float64   `json:"threshold"`
	Spread    float64   `json:"spread"`
	Updated   time.Time `json:"updated"`
}

// ReadReport returns nil if there is no report that can be read.
func ReadReport(files store.Config) *Report {
	var report Report
	if data, err := pemfile.ReadFile(path(files, reportSuffix)); err != nil || json.Unmarshal(data, &report) != nil {
		return nil
	}
	return &report
}

// Running reports whether an agent keeps the certificate now.
func Running(files store.Config) bool {
	lock := flock.New(path(files, aliveSuffix), flock.SetFlag(os.O_RDONLY))
	defer func() { _ = lock.Close() }()
	free, err := lock.TryRLock()
	return err == nil && !free
}

// Find returns the certificates that dir holds, or is about to.
func Find(dir string) ([]store.Config, error) {
	entries, err := os.ReadDir(dir)
	var prefixes []string
	for _, entry := range entries {
		name, hidden := strings.CutPrefix(entry.Name(), ".")
		for _, suffix := range []string{"-current.pem", "-updated.pem", "-pending.key", reportSuffix} {
			// A report that an agent left says nothing about a certificate that is no longer kept.
			prefix, ok := strings.CutSuffix(name, suffix)
			if ok && prefix != "" && hidden == (suffix == reportSuffix) && (!hidden || Running(store.Config{Dir: dir, Prefix: prefix})) {
				prefixes = append(prefixes, prefix)
			}
		}
	}
	slices.Sort(prefixes)
	var found []store.Config
	for _, prefix := range slices.Compact(prefixes) {
		found = append(found, store.Config{Dir: dir, Prefix: prefix})
	}
	return found, err
}
