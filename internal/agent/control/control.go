// Package control lets commands see and steer a running agent, through hidden
// files beside each certificate. Whoever may write the folder may steer it.
package control

import (
	"cmp"
	"context"
	"crypto/x509"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/gofrs/flock"

	"github.com/certrotor/certrotor/health"
	"github.com/certrotor/certrotor/internal/chain"
	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/manager"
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

// RenewPath is the file whose presence asks for a renewal.
func RenewPath(files store.Config) string { return path(files, renewSuffix) }

// TakeRenewRequest calls renew if that file is there, and removes it.
func TakeRenewRequest(files store.Config, renew func()) {
	if files.Dir == "" {
		return
	}
	if err := os.Remove(RenewPath(files)); err == nil {
		renew()
	}
}

// Renew tells the running agent to rotate, and returns the new certificate once
// it is stored. It passes each new thing that the agent waits for to progress.
func Renew(ctx context.Context, files store.Config, progress func(summary string)) (*x509.Certificate, error) {
	files = Follow(files)
	old, err := storedLeaf(files)
	if err != nil {
		return nil, err
	}
	if !Running(files) {
		return nil, fmt.Errorf("no agent keeps %s in %s; start one, or name its folder", files.Prefix, files.Dir)
	}
	var before, last Report
	if report := ReadReport(files); report != nil {
		before = *report
	}
	if before.Kind == NotStarted {
		return nil, fmt.Errorf("the agent cannot start %s: %w", files.Prefix, before.Conditions.Err(health.Attention))
	}
	request := RenewPath(files)
	if err := (disk.Writer{Volatile: true}).WriteFile(request, nil, 0o644); err != nil {
		return nil, fmt.Errorf("%w; run this as the agent's user", err)
	}
	defer func() { _ = disk.Writer{}.Remove(request) }()
	for ctx.Err() == nil {
		wallclock.Sleep(ctx, 50*time.Millisecond)
		if leaf, _ := storedLeaf(files); leaf != nil && !leaf.Equal(old) {
			return leaf, nil
		}
		if !Running(files) {
			return nil, fmt.Errorf("the agent stopped before it renewed %s", files.Prefix)
		}
		report := ReadReport(files)
		if report == nil {
			continue
		}
		if report.Refusals > before.Refusals {
			return nil, fmt.Errorf("%s was not renewed; the agent is %s", files.Prefix, report.Summary)
		}
		if report.Summary != last.Summary && report.State != manager.Idle {
			progress(report.Summary)
		}
		last = *report
	}
	return nil, fmt.Errorf("%s is not renewed yet, and the agent keeps trying: %s", files.Prefix, last.Summary)
}

func storedLeaf(files store.Config) (*x509.Certificate, error) {
	if report := ReadReport(files); report != nil && report.Secret != nil {
		return report.Secret.Certificate(), nil
	}
	state, err := store.Read(files)
	if state.Current == nil {
		return nil, err
	}
	return chain.Leaf(state.Current.Pair), nil
}
