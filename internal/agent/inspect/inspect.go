// Package inspect says how a stored certificate is doing, and why its request is
// stuck. Its types are the JSON of the status command, whose fields are a promise.
package inspect

import (
	"crypto/ecdsa"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/x509"
	"fmt"
	"os"
	"time"

	"github.com/certrotor/certrotor/internal/agent/control"
	"github.com/certrotor/certrotor/internal/names"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/jitter"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/store"
)

// Health sums a certificate up.
type Health string

// Attention is a valid certificate that is overdue, is being replaced, or has a fault beside it.
const (
	Valid     Health = "valid"
	Attention Health = "attention"
	Invalid   Health = "invalid"
)

// A Finding is all that is known of one certificate.
type Finding struct {
	Name   string `json:"name"`
	File   string `json:"file"`
	Health Health `json:"health"`
	// Problems say why Health is not Valid.
	Problems    []string     `json:"problems,omitempty"`
	Certificate *Certificate `json:"certificate,omitempty"`
	Pending     *Pending     `json:"pending,omitempty"`
	Agent       *Agent       `json:"agent,omitempty"`
	Diagnoses   []Diagnosis  `json:"diagnoses,omitempty"`
}

// Certificate is the leaf, and when it is to be replaced.
type Certificate struct {
	Subject     string    `json:"subject"`
	Names       []string  `json:"names"`
	Issuer      string    `json:"issuer"`
	Key         string    `json:"key"`
	Serial      string    `json:"serial"`
	SHA256      string    `json:"sha256"`
	NotBefore   time.Time `json:"notBefore"`
	NotAfter    time.Time `json:"notAfter"`
	WindowStart time.Time `json:"windowStart"`
	WindowEnd   time.Time `json:"windowEnd"`
	RotateAt    time.Time `json:"rotateAt"`
}

// Pending is the request that has given no certificate yet.
type Pending struct {
	Request string    `json:"request"`
	Since   time.Time `json:"since"`
}

// Agent is the last word of the process that keeps the certificate.
type Agent struct {
	Running bool           `json:"running"`
	State   manager.State  `json:"state"`
	Reason  manager.Reason `json:"reason,omitempty"`
	Summary string         `json:"summary"`
	Updated time.Time      `json:"updated"`
}

// Store inspects a certificate in an agent's folder. It changes nothing.
func Store(files store.Config, now time.Time) (Finding, error) {
	state, err := store.Read(files)
	if err != nil {
		return Finding{}, err
	}
	f := Finding{Name: files.Prefix, File: files.CurrentPath(), Health: Valid}
	var window jitter.Window
	report := control.ReadReport(files)
	if report != nil {
		window = jitter.Window{Threshold: report.Threshold, Spread: report.Spread}
		f.Agent = &Agent{control.Running(files), report.State, report.Reason, report.Summary, report.Updated}
	}
	if state.Current != nil {
		f.Certificate = describe(state.Current.Pair.Leaf, window, state.Current.Received)
	}
	f.judgeDates(now)
	if state.Damage != nil {
		f.flag(Attention, "damaged files: "+state.Damage.Error())
	}
	if state.Pending != nil {
		f.Pending = &Pending{state.Pending.Name, state.Pending.Since}
		f.flag(Attention, "a request has given no certificate yet")
	}
	if f.Agent != nil && f.Agent.Running {
		if report.Problem != "" {
			f.flag(Attention, report.Problem)
		} else if report.State != manager.Idle && f.Health == Valid {
			f.flag(Attention, report.Summary)
		}
	}
	return f, nil
}

// File inspects the first certificate in any PEM file, or the one that fits a key in it.
func File(path string, now time.Time) (Finding, error) {
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		return Finding{Name: path, File: path, Health: Invalid, Problems: []string{"the folder holds no NAME-current.pem; name an agent's --cert-dir, or a file"}}, nil
	}
	contents, err := pemfile.Load(path)
	if err != nil {
		return Finding{}, err
	}
	if len(contents.Certificates) == 0 {
		return Finding{}, fmt.Errorf("%s holds no certificate", path)
	}
	leaf := contents.Certificates[0]
	if pair, err := contents.Pair(); err == nil {
		leaf = pair.Leaf
	}
	f := Finding{Name: path, File: path, Health: Valid, Certificate: describe(leaf, jitter.Window{}, time.Time{})}
	f.judgeDates(now)
	return f, nil
}

func (f *Finding) judgeDates(now time.Time) {
	switch c := f.Certificate; {
	case c == nil:
		f.flag(Invalid, "there is no certificate")
	case !now.Before(c.NotAfter):
		f.flag(Invalid, "it has expired")
	case now.Before(c.NotBefore):
		f.flag(Invalid, "it is not valid yet; check this host's clock")
	case !now.Before(c.RotateAt):
		f.flag(Attention, "its rotation is due")
	}
}

func (f *Finding) flag(health Health, problem string) {
	if f.Problems = append(f.Problems, problem); f.Health != Invalid {
		f.Health = health
	}
}

func describe(leaf *x509.Certificate, window jitter.Window, received time.Time) *Certificate {
	if window.Validate() != nil {
		window = jitter.DefaultWindow()
	}
	c := &Certificate{
		Subject: leaf.Subject.String(), Names: append([]string{}, names.Of(leaf).Alternative()...), Issuer: leaf.Issuer.String(),
		Key: leaf.PublicKeyAlgorithm.String(), Serial: leaf.SerialNumber.Text(16), SHA256: fmt.Sprintf("%x", sha256.Sum256(leaf.Raw)),
		NotBefore: leaf.NotBefore, NotAfter: leaf.NotAfter, RotateAt: window.Due(leaf, received),
	}
	c.WindowStart, c.WindowEnd = window.Bounds(leaf)
	switch key := leaf.PublicKey.(type) {
	case *ecdsa.PublicKey:
		c.Key += " " + key.Curve.Params().Name
	case *rsa.PublicKey:
		c.Key += fmt.Sprint(" ", key.N.BitLen())
	}
	return c
}
