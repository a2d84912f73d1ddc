// Package signer decides and signs the CSRs of one custom signer. It is what "certrotor sign" runs.
//
// The rules are those of [approver.Custom]. The CA is in a Secret or a file. A missing Secret gets a new CA,
// which renews itself. A CA that was given is followed, and never written.
//
// docs/signer.md has the tasks; see also docs/threat-model.md.
package signer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/rest"

	"github.com/certrotor/certrotor/approver"
	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/trust"
)

// The defaults of a [Config].
const (
	DefaultMaxLifetime = 30 * 24 * time.Hour
	DefaultCALifetime  = 3 * 365 * 24 * time.Hour
)

// Config describes a [Signer].
type Config struct {
	// Rules names the signer, and says who may have which name. New sets its Issuer and Statuses.
	Rules approver.Custom
	// Reserved has IPs and DNS names that nobody gets.
	Reserved []string
	// CA is "secret:NAMESPACE/NAME", or "file:PATH". A Secret or a folder has tls.crt, tls.key and, if they are
	// needed, further CAs to publish in ca.crt. A file has the key too, or is NAME.crt beside NAME.key.
	CA string
	// Publish lists the places that get the CA bundle.
	Publish []trust.Target
	// MaxLifetime is the longest that a certificate gets, and CALifetime that of a CA which the Signer makes.
	MaxLifetime, CALifetime time.Duration
	// Cluster returns the credentials. It is called again before requests. The default is [rest.InClusterConfig].
	Cluster func() (*rest.Config, error)
	// DryRun logs and counts verdicts, and writes nothing. NeverDeny leaves pending what would be denied.
	DryRun, NeverDeny bool
	// Logger is slog.Default() if nil.
	Logger *slog.Logger
}

// A Signer is safe for concurrent use. Any number with the same Config may run at once.
type Signer struct {
	approver  *approver.Approver
	issuer    *issuer
	source    source
	publisher *trust.Syncer
}

// New checks config, and starts nothing.
func New(config Config) (_ *Signer, err error) {
	config.Logger = cmp.Or(config.Logger, slog.Default())
	config.MaxLifetime, config.CALifetime = cmp.Or(config.MaxLifetime, DefaultMaxLifetime), cmp.Or(config.CALifetime, DefaultCALifetime)
	if config.Cluster == nil {
		config.Cluster = rest.InClusterConfig
	}
	conn, err := kube.Open(config.Cluster)
	if err != nil {
		return nil, err
	}
	s := &Signer{issuer: &issuer{conn: conn, log: config.Logger}}
	requests := kube.CSRs().On(conn, "")
	config.Rules.Issuer, config.Rules.Statuses = s.issuer, requests
	if s.approver, err = approver.New(approver.Config{
		Custom: &config.Rules, Reserved: config.Reserved, Requests: requests, Nodes: kube.Nodes().On(conn, ""), Ping: conn.Ping,
		MaxLifetime: config.MaxLifetime, DryRun: config.DryRun, NeverDeny: config.NeverDeny, Logger: config.Logger,
	}); err != nil {
		return nil, err
	}
	publishing := trust.Config{Local: s.issuer, Targets: config.Publish, Cluster: config.Cluster, Logger: config.Logger}
	if s.publisher, err = trust.New(publishing); err != nil {
		return nil, err
	}
	if config.DryRun {
		s.publisher, _ = trust.New(trust.Config{Local: s.issuer, Logger: config.Logger})
	}
	s.source, err = newSource(config, conn, s.publisher)
	return s, err
}

// Run signs until ctx ends, and then returns nil. It fails if the first CA that it reads cannot be used.
// It tries again after any other fault, which the log and [Signer.Status] report.
func (s *Signer) Run(ctx context.Context) error {
	running, ctx := errgroup.WithContext(ctx)
	running.Go(func() error { return s.approver.Run(ctx) })
	running.Go(func() error { return s.issuer.publish(ctx, s.publisher) })
	running.Go(func() error { return s.issuer.follow(ctx, s.source) })
	return running.Wait()
}

// Status is a snapshot of a [Signer].
type Status struct {
	// The approver's Err is set while nothing is signed.
	approver.Status
	// CAErr says why the CA cannot be read, renewed or published. The last good one may still sign.
	CAErr error
	// NotAfter is the end of the CA that signs, or zero.
	NotAfter time.Time
}

// Status returns a snapshot.
func (s *Signer) Status() Status {
	state := s.issuer.current()
	status := Status{Status: s.approver.Status(), CAErr: cmp.Or(state.fault, s.issuer.Ready())}
	if state.ca != nil {
		status.NotAfter = state.ca.Cert.NotAfter
	}
	for _, target := range s.publisher.Status().Targets {
		if target.Err != nil {
			status.CAErr = errors.Join(status.CAErr, fmt.Errorf("the bundle is not in %s: %w", target.Name, target.Err))
		}
	}
	return status
}
