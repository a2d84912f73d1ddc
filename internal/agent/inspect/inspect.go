// Package inspect says how a stored certificate is doing, and why its request is
// stuck. Its types are the JSON of the status command, whose fields are a promise.
package inspect

import (
	"context"
	"crypto/ecdsa"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"syscall"
	"time"

	certv1 "k8s.io/api/certificates/v1"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/health"
	"github.com/certrotor/certrotor/internal/agent/control"
	"github.com/certrotor/certrotor/internal/chain"
	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/kubelet"
	"github.com/certrotor/certrotor/internal/names"
	"github.com/certrotor/certrotor/jitter"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/node"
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

// A Finding is all that is known of one certificate, or of one CA bundle of an agent.
type Finding struct {
	Name string `json:"name"`
	File string `json:"file"`
	// Secret is NAMESPACE/NAME if that holds the certificate, in place of File.
	Secret string `json:"secret,omitempty"`
	Health Health `json:"health"`
	// RenewedBy is "certrotor", "the kubelet", or a text that begins with "nobody".
	RenewedBy string `json:"renewedBy,omitempty"`
	// Problems say why Health is not Valid.
	Problems    []string     `json:"problems,omitempty"`
	Certificate *Certificate `json:"certificate,omitempty"`
	Pending     *Pending     `json:"pending,omitempty"`
	Agent       *Agent       `json:"agent,omitempty"`
	Diagnoses   []Diagnosis  `json:"diagnoses,omitempty"`
	// Conditions are those of the agent's last report that are not true.
	Conditions health.Conditions `json:"conditions,omitempty"`

	commonName string
	// foreign means that another program stored the certificate.
	foreign bool
	// kubeletUser, if set, makes this certificate's requests.
	kubeletUser string
	unconfirmed bool
	// Loose is true for a certificate that is in no store.
	Loose bool `json:"-"`
}

// Certificate is the leaf, with the validity of its chain, and when it is to be replaced, if anything is known to do that.
type Certificate struct {
	CA          bool      `json:"ca,omitempty"`
	Subject     string    `json:"subject"`
	Names       []string  `json:"names"`
	Issuer      string    `json:"issuer"`
	Key         string    `json:"key"`
	Serial      string    `json:"serial"`
	SHA256      string    `json:"sha256"`
	NotBefore   time.Time `json:"notBefore"`
	NotAfter    time.Time `json:"notAfter"`
	WindowStart time.Time `json:"windowStart,omitzero"`
	WindowEnd   time.Time `json:"windowEnd,omitzero"`
	RotateAt    time.Time `json:"rotateAt,omitzero"`
	// LeafNotAfter is set if an intermediate expires before the leaf does.
	LeafNotAfter time.Time `json:"leafNotAfter,omitzero"`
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
	// Forbidden means that RBAC refused its latest API request.
	Forbidden bool `json:"forbidden,omitempty"`
}

func (f *Finding) agentRuns() bool { return f.Agent != nil && f.Agent.Running }

// NeedsDiagnosis reports whether the cluster may know more.
func (f *Finding) NeedsDiagnosis() bool {
	return f.Pending != nil || f.Health != Valid && (f.Agent != nil && f.Agent.State != "" || f.kubeletUser != "")
}

// inStore inspects an entry in an agent's folder. It changes nothing.
func inStore(files store.Config, now time.Time) (Finding, error) {
	var found Finding
	inspected := make(chan error, 1)
	go func() {
		var err error
		found, err = inspectStore(files, now)
		inspected <- err
	}()
	select {
	case err := <-inspected:
		return found, err
	case <-time.After(disk.Patience):
		return Finding{Name: files.Prefix, Health: Invalid, Problems: []string{disk.ErrHanging.Error()}}, nil
	}
}

func inspectStore(files store.Config, now time.Time) (Finding, error) {
	files = control.Follow(files)
	f := Finding{Name: files.Prefix, Health: Valid}
	report := control.ReadReport(files)
	if report == nil {
		report = new(control.Report)
	} else {
		f.Agent = &Agent{control.Running(files), report.State, report.Reason, report.Summary, report.Updated, report.Forbidden}
	}
	switch {
	case report.Kind == control.Bundle || report.Kind == control.NotStarted && f.agentRuns():
	case report.Secret != nil:
		f.inspectSecret(report, now)
	default:
		if err := f.inspectFiles(files, report, now); err != nil {
			return Finding{}, err
		}
	}
	if f.Pending != nil {
		f.flag(Attention, noCertificateYet)
	}
	if !f.agentRuns() && f.File == "" {
		f.flag(Attention, "no agent runs, so this is only its last report")
	}
	f.judgeConditions(report)
	return f, nil
}

func (f *Finding) judgeConditions(report *control.Report) {
	for _, c := range report.Conditions {
		// Of a stopped agent's word, only what the files cannot show still counts.
		if lasts := !c.Passing && !slices.Contains([]string{health.Valid, health.Stored, health.Writable}, c.Type); !f.agentRuns() && f.File != "" && !lasts {
			continue
		}
		switch f.Conditions = append(f.Conditions, c); {
		case c.Type == health.Valid && c.Certificate != "" && f.Health == Invalid, c.Type == health.Current && f.Health != Valid:
			// The dates and the pending request have said so.
		case c.Blocks == health.Readiness && c.Type != health.Delivered && (c.State == health.False || c.Reason == "Unusable" || report.Kind == control.Bundle):
			f.flag(Invalid, c.String())
		default:
			f.flag(Attention, c.String())
		}
	}
}

const noCertificateYet = "a request has given no certificate yet"

func (f *Finding) inspectFiles(files store.Config, report *control.Report, now time.Time) error {
	state, err := store.Read(files)
	if err != nil {
		return err
	}
	f.File = files.CurrentPath()
	if current := state.Current; current != nil {
		f.Certificate = describe(chain.Leaf(current.Pair), report.Window(), current.Received)
		f.commonName, f.foreign = current.Pair.Leaf.Subject.CommonName, current.Received.IsZero()
	}
	f.judgeDates(now)
	f.judgeDisk(files.Dir)
	if state.Damage != nil {
		f.flag(Attention, "damaged files: "+state.Damage.Error())
	}
	if state.Pending != nil {
		f.Pending = &Pending{state.Pending.Name, state.Pending.Since}
	}
	return nil
}

func (f *Finding) inspectSecret(report *control.Report, now time.Time) {
	secret := report.Secret
	f.Secret = secret.Name
	if leaf := secret.Certificate(); leaf != nil {
		f.Certificate = describe(leaf, report.Window(), time.Time{})
		f.Certificate.RotateAt = secret.RotateAt
	}
	f.judgeDates(now)
	if secret.Request != "" {
		f.Pending = &Pending{secret.Request, secret.Since}
	}
}

func (f *Finding) judgeDisk(dir string) {
	// The agent cannot report this itself. Other errors may be about this user alone.
	if err := disk.CheckWritable(dir); errors.Is(err, syscall.EROFS) && f.agentRuns() {
		f.flag(Attention, "the next certificate cannot be stored: "+err.Error())
	}
	if disk.IsFull(dir) {
		f.flag(Attention, "the disk of "+dir+" is full (no space left on device), so no new certificate can be stored")
	}
}

func (f *Finding) judgeDates(now time.Time) {
	switch c := f.Certificate; {
	case c == nil:
		f.flag(Invalid, "there is no certificate")
	case !now.Before(c.NotAfter):
		f.flag(Invalid, "it has expired")
	case now.Before(c.NotBefore):
		f.flag(Invalid, "it is not valid yet; check this host's clock")
	case !c.RotateAt.IsZero() && !now.Before(c.RotateAt):
		f.flag(Attention, "its rotation is due")
	}
}

func (f *Finding) flag(level Health, problem string) {
	f.Problems = append(f.Problems, problem)
	if f.Health != Invalid {
		f.Health = level
	}
}

func describe(leaf *x509.Certificate, window jitter.Window, received time.Time) *Certificate {
	if window.Validate() != nil {
		window = jitter.DefaultWindow()
	}
	c := &Certificate{
		CA: leaf.IsCA, Subject: leaf.Subject.String(), Names: append([]string{}, names.Of(leaf).Alternative()...), Issuer: leaf.Issuer.String(),
		Key: leaf.PublicKeyAlgorithm.String(), Serial: leaf.SerialNumber.Text(16), SHA256: fmt.Sprintf("%x", sha256.Sum256(leaf.Raw)),
		NotBefore: leaf.NotBefore, NotAfter: leaf.NotAfter, RotateAt: window.Due(leaf, received),
	}
	if own, err := x509.ParseCertificate(leaf.Raw); err == nil && own.NotAfter.After(leaf.NotAfter) {
		c.LeafNotAfter = own.NotAfter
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

// withKubelet completes the findings of a folder that a kubelet keeps. A kubelet
// stores no pending request, so the serving certificate's Diagnose searches for one.
// If that certificate is missing, it gets a finding, which may stay [Finding.Unconfirmed].
func withKubelet(dir string, findings []Finding) []Finding {
	named := func(prefix string) int {
		return slices.IndexFunc(findings, func(f Finding) bool { return f.Name == prefix })
	}
	client, serving := named(node.ClientPrefix), named(node.ServingPrefix)
	if client < 0 || findings[client].commonName == "" {
		return findings
	}
	// An agent may keep the client certificate, and leave the other to the kubelet.
	rotatesServing := kubelet.Using(dir).RotatesServing
	if !rotatesServing && (!findings[client].foreign || findings[client].agentRuns()) {
		return findings
	}
	if serving < 0 {
		files := store.Config{Dir: dir, Prefix: node.ServingPrefix}
		missing := Finding{Name: files.Prefix, File: files.CurrentPath(), unconfirmed: !rotatesServing}
		missing.flag(Invalid, "there is no certificate, so kubectl logs and kubectl exec fail on this node")
		serving, findings = len(findings), append(findings, missing)
	}
	if f := findings[serving]; !f.agentRuns() && f.Pending == nil {
		findings[serving].kubeletUser = findings[client].commonName
	}
	return findings
}

// Unconfirmed is true for a missing serving certificate that the kubelet may not
// want: neither its settings nor a request of its say so.
func (f Finding) Unconfirmed() bool { return f.unconfirmed && f.Pending == nil }

// findKubeletRequest returns the kubelet's newest serving request, or nil if that has been answered.
func (f *Finding) findKubeletRequest(ctx context.Context, requests csr.Client) (*certv1.CertificateSigningRequest, error) {
	var newest *certv1.CertificateSigningRequest
	stream := listwatch.Stream[*certv1.CertificateSigningRequest, *certv1.CertificateSigningRequestList]{
		API: requests, FieldSelector: "spec.signerName=" + certv1.KubeletServingSignerName,
	}
	err := stream.Each(ctx, func(request *certv1.CertificateSigningRequest) {
		if request.Spec.Username == f.kubeletUser && (newest == nil || newest.CreationTimestamp.Before(&request.CreationTimestamp)) {
			newest = request
		}
	})
	if err != nil || newest == nil || len(newest.Status.Certificate) > 0 {
		return nil, err
	}
	return newest, nil
}
