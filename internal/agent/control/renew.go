package control

import (
	"context"
	"crypto/x509"
	"fmt"
	"os"
	"time"

	"github.com/certrotor/certrotor/health"
	"github.com/certrotor/certrotor/internal/chain"
	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/store"
)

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
