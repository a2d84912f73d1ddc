// Package control lets commands see and steer a running agent, through hidden
// files beside each certificate. Whoever may write the folder may steer it.
package control

import (
	"bytes"
	"cmp"
	"context"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/health"
	"github.com/certrotor/certrotor/internal/chain"
	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/jitter"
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
func Running(files store.Config) bool { return disk.IsLocked(path(files, aliveSuffix)) }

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
	disk.RemoveLeftovers(request)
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

// A Kind is what a Report is about.
type Kind string

// The kinds.
const (
	Certificate Kind = ""
	Bundle      Kind = "bundle"
	// NotStarted is an entry that cannot be opened, as its conditions say.
	NotStarted Kind = "not_started"
	// Redirect is a certificate whose files and report are in Dir.
	Redirect Kind = "redirect"
)

// A Report is what an agent last said about an entry. It stays when the agent stops.
type Report struct {
	Kind   Kind           `json:"kind,omitempty"`
	State  manager.State  `json:"state"`
	Reason manager.Reason `json:"reason,omitempty"`
	// Summary is the state in one sentence, and Conditions are those that are not true.
	Summary    string            `json:"summary"`
	Conditions health.Conditions `json:"conditions,omitempty"`
	// Forbidden means that RBAC refused the agent's latest API request.
	Forbidden bool `json:"forbidden,omitempty"`
	// Refusals counts the requests that ended without a usable certificate.
	Refusals  int       `json:"refusals"`
	Threshold float64   `json:"threshold"`
	Spread    float64   `json:"spread"`
	Updated   time.Time `json:"updated"`

	Secret *Secret `json:"secret,omitempty"`
	Dir    string  `json:"dir,omitempty"`
	// TrustedBy stands for the agent's CA bundles that have had the issuer of a certificate from Signer.
	TrustedBy []string `json:"trustedBy,omitempty"`
	Signer    string   `json:"signer,omitempty"`
}

// A Secret is the public part of a store that is not on this host.
type Secret struct {
	Name string `json:"name"`
	// Leaf is DER, and the validity is that of its chain.
	Leaf      []byte    `json:"leaf,omitempty"`
	NotBefore time.Time `json:"notBefore,omitzero"`
	NotAfter  time.Time `json:"notAfter,omitzero"`
	RotateAt  time.Time `json:"rotateAt,omitzero"`
	Request   string    `json:"request,omitempty"`
	Since     time.Time `json:"since,omitzero"`
}

// Describe returns the report on a certificate.
func Describe(s manager.Status, window jitter.Window) Report {
	report := Report{
		State: s.State, Reason: s.Reason, Summary: s.String(), Forbidden: apierrors.IsForbidden(s.Err),
		Refusals: s.Failures[manager.MissingNames], Threshold: window.Threshold, Spread: window.Spread,
	}
	for _, outcome := range []csr.Outcome{csr.Denied, csr.Failed, csr.Foreign, csr.BadAnswer, csr.Renamed} {
		report.Refusals += s.Failures[manager.Cause(outcome)]
	}
	return report
}

// Window returns the agent's rotation window.
func (r *Report) Window() jitter.Window {
	return jitter.Window{Threshold: r.Threshold, Spread: r.Spread}
}

// DescribeSecret returns what the manager holds of the named Secret.
func DescribeSecret(name string, s manager.Status) *Secret {
	secret := &Secret{Name: name, RotateAt: s.RotateAt, Request: s.Request, Since: s.Since}
	if c := s.Certificate; c != nil {
		secret.Leaf, secret.NotBefore, secret.NotAfter = c.Raw, c.NotBefore, c.NotAfter
	}
	return secret
}

// Certificate returns nil if there is none.
func (s *Secret) Certificate() *x509.Certificate {
	leaf, err := x509.ParseCertificate(s.Leaf)
	if err != nil {
		return nil
	}
	leaf.NotBefore, leaf.NotAfter = s.NotBefore, s.NotAfter
	return leaf
}

// ReadReport returns nil if there is no report that can be read.
func ReadReport(files store.Config) *Report {
	data, err := pemfile.ReadFile(path(files, reportSuffix))
	if err != nil {
		return nil
	}
	var report Report
	if err := json.Unmarshal(data, &report); err != nil {
		return nil
	}
	return &report
}

// A Reporter keeps one entry's report, and shows that its agent runs. Its
// failures are silent: they cost a view of the agent, never a certificate.
type Reporter struct {
	files   store.Config
	alive   *disk.Lock
	written []byte
}

// NewReporter touches nothing until the first Write. Without a Dir it never does.
func NewReporter(files store.Config) *Reporter {
	return &Reporter{files: files, alive: disk.NewLock(path(files, aliveSuffix))}
}

// Write replaces the report, unless it is unchanged or another process keeps the entry.
func (r *Reporter) Write(report Report) {
	if r.files.Dir == "" {
		return
	}
	file := path(r.files, reportSuffix)
	if r.written == nil {
		_ = disk.MkdirAll(r.files.Dir)
	}
	// A reader has the lock for a moment only.
	if err := retry.Briefly(disk.ErrLocked, 10).Do(context.Background(), r.alive.Hold); err != nil {
		return
	}
	if r.written == nil {
		disk.RemoveLeftovers(file)
	}
	undated, _ := json.Marshal(report)
	if _, err := os.Stat(file); err == nil && bytes.Equal(undated, r.written) {
		return
	}
	report.Updated = time.Now().UTC().Truncate(time.Second)
	dated, _ := json.Marshal(report)
	err := disk.Writer{Volatile: true}.WriteFile(file, dated, 0o600)
	if err != nil {
		// A full disk, or a folder that takes no new file, still has room in the old report.
		err = os.WriteFile(file, dated, 0o600)
	}
	if err == nil {
		r.written = undated
	}
}

// Close leaves the last report in place.
func (r *Reporter) Close() { _ = r.alive.Release() }

// RemoveReport deletes the report of an entry, unless an agent keeps that.
func RemoveReport(files store.Config) {
	if files.Dir != "" && !Running(files) {
		_ = os.Remove(path(files, reportSuffix))
	}
}
