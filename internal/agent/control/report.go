package control

import (
	"bytes"
	"context"
	"crypto/x509"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/health"
	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/jitter"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/store"
)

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
	alive   disk.Lock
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
		own := []string{file, DeliveredPath(r.files), RenewPath(r.files)}
		disk.RemoveLeftoversIn(r.files.Dir, func(name string) bool { return slices.Contains(own, filepath.Join(r.files.Dir, name)) })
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
