package signer

import (
	"bytes"
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"iter"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/certrotor/certrotor/approver"
	"github.com/certrotor/certrotor/internal/authority"
	"github.com/certrotor/certrotor/internal/chain"
	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/trust"
)

// A signingCA never changes. The dates of its Cert are cut to those of the CAs above it.
type signingCA struct {
	authority.CA
	// intermediates go behind each leaf, and bundle is what peers must trust.
	intermediates, bundle []*x509.Certificate
}

// An unusable error says that what a source holds is no CA to sign with.
type unusable struct{ error }

// parseCA takes a chain in any order, its key, and further CAs to publish.
func parseCA(certPEM, keyPEM, bundlePEM []byte) (*signingCA, error) {
	pair, err := pemfile.ParsePair(nil, certPEM, keyPEM)
	if err != nil {
		return nil, unusable{err}
	}
	ca := new(signingCA)
	if ca.CA, err = authority.FromPair(pair); err != nil {
		return nil, unusable{err}
	}
	if len(bytes.TrimSpace(bundlePEM)) > 0 {
		contents, err := pemfile.ParseBundle(bundlePEM)
		if err != nil {
			return nil, unusable{fmt.Errorf("ca.crt: %w", err)}
		}
		ca.bundle = contents.Certificates
	}
	path := chain.Path(ca.Cert, slices.Concat(chain.Intermediates(pair), ca.bundle))
	top := path[len(path)-1]
	if !slices.ContainsFunc(ca.bundle, top.Equal) {
		ca.bundle = append(ca.bundle, top)
	}
	if ca.intermediates = path; chain.IsSelfSigned(path) {
		ca.intermediates = path[:len(path)-1]
	}
	cut := *ca.Cert
	for _, cert := range path {
		cut.NotBefore = slices.MaxFunc([]time.Time{cut.NotBefore, cert.NotBefore}, time.Time.Compare)
		cut.NotAfter = slices.MinFunc([]time.Time{cut.NotAfter, cert.NotAfter}, time.Time.Compare)
	}
	if ca.Cert = &cut; time.Now().After(cut.NotBefore) {
		if _, err := ca.issue(&x509.Certificate{PublicKey: ca.Key.Public()}, time.Hour); errors.Is(err, approver.ErrConstrained) {
			return nil, unusable{err}
		}
	}
	return ca, nil
}

// issue checks its result, since a CA that was given may have constraints on names, purposes or the length of its path.
func (ca *signingCA) issue(template *x509.Certificate, lifetime time.Duration) ([]byte, error) {
	leaf, err := ca.Sign(template, template.PublicKey, lifetime)
	if err != nil {
		return nil, err
	}
	options := x509.VerifyOptions{Roots: chain.Pool(ca.bundle), Intermediates: chain.Pool(ca.intermediates), CurrentTime: leaf.NotAfter}
	for i := range max(1, len(leaf.ExtKeyUsage)) {
		options.KeyUsages = append(slices.Clone(leaf.ExtKeyUsage), x509.ExtKeyUsageAny)[i : i+1]
		if _, err := leaf.Verify(options); err != nil {
			return nil, fmt.Errorf("%w: %w", approver.ErrConstrained, err)
		}
	}
	return pemfile.EncodeBundle(append([]*x509.Certificate{leaf}, ca.intermediates...)), nil
}

// A source yields its CA at the start, and again every few seconds and after each change, until ctx ends.
// An error may come with a CA that can still be used.
type source func(ctx context.Context) iter.Seq2[*signingCA, error]

// An issuer signs with the last good CA of a source.
type issuer struct {
	conn  *kube.Conn
	log   *slog.Logger
	state latest.Value[issuerState]
}

type issuerState struct {
	ca    *signingCA
	fault error
}

func (s issuerState) isOutdated() bool { return s.ca == nil || errors.As(s.fault, new(outdated)) }

func (i *issuer) current() issuerState { return *cmp.Or(i.state.Load(), new(issuerState)) }

func (i *issuer) follow(ctx context.Context, from source) error {
	var fault retry.Fault
	for ca, err := range from(ctx) {
		last := i.current().ca
		if ca != nil && (last == nil || !last.Cert.Equal(ca.Cert)) {
			if refusal := i.refuseClusterCA(ctx, ca); refusal != nil {
				ca, err = nil, refusal
			} else {
				i.announce(ca)
			}
		}
		if last == nil && errors.As(err, new(unusable)) {
			return fmt.Errorf("the CA cannot be used: %w", err)
		}
		if fault.IsNew(err) && ctx.Err() == nil {
			i.log.Error("cannot keep the CA up to date; trying again", "error", err)
		}
		i.state.Store(&issuerState{cmp.Or(ca, last), err})
	}
	return nil
}

// publish runs the publisher while the CA is current. An outdated replica would put an old bundle back.
func (i *issuer) publish(ctx context.Context, publisher *trust.Syncer) error {
	await := func(outdated bool) {
		for range latest.Changes(ctx, i.Changed) {
			if i.current().isOutdated() == outdated {
				return
			}
		}
	}
	for await(false); ctx.Err() == nil; await(false) {
		current, stop := context.WithCancel(ctx)
		var publishing sync.WaitGroup
		publishing.Go(func() {
			_ = publisher.Once(current) // This reads the bundle before it writes. Run reports any fault.
			_ = publisher.Run(current)
		})
		await(true)
		stop()
		publishing.Wait()
	}
	return nil
}

func (i *issuer) announce(ca *signingCA) {
	i.log.Info("signing with the CA", "subject", ca.Cert.Subject.String(), "notAfter", ca.Cert.NotAfter)
	if !chain.IsSelfSigned(ca.bundle) {
		i.log.Warn("the bundle has no root, and OpenSSL trusts no other CA; add the root to ca.crt, or to the chain")
	}
}

// refuseClusterCA keeps a rule for a service's name from making a user, a node or an API server of the cluster.
func (i *issuer) refuseClusterCA(ctx context.Context, ca *signingCA) error {
	ctx, cancel := context.WithTimeout(ctx, listwatch.RequestTimeout)
	defer cancel()
	served, err := i.conn.Served(ctx)
	if err != nil {
		return outdated{fmt.Errorf("cannot tell whether the new CA is the cluster's own: %w", err)}
	}
	trusted, _ := pemfile.ParseBundle(i.conn.CAs())
	for _, ours := range append([]*x509.Certificate{ca.Cert}, ca.intermediates...) {
		if slices.ContainsFunc(served, func(cert *x509.Certificate) bool { return cert.CheckSignatureFrom(ours) == nil }) ||
			slices.ContainsFunc(trusted.Certificates, func(theirs *x509.Certificate) bool {
				return pemfile.SameKey(theirs.PublicKey, ours.PublicKey) || ours.CheckSignatureFrom(theirs) == nil
			}) {
			return unusable{errors.New("it is the cluster's own CA, or below it, so the API server would accept its certificates; give the signer a CA of its own")}
		}
	}
	return nil
}

func (i *issuer) Ready() error {
	switch state, now := i.current(), time.Now(); {
	case state.ca == nil:
		return cmp.Or(state.fault, errors.New("still reading the CA"))
	case now.Before(state.ca.Cert.NotBefore):
		return fmt.Errorf("the CA is not valid until %s", state.ca.Cert.NotBefore.Format(time.RFC3339))
	case !now.Before(state.ca.Cert.NotAfter):
		return fmt.Errorf("the CA expired at %s", state.ca.Cert.NotAfter.Format(time.RFC3339))
	case state.isOutdated():
		return state.fault
	}
	return nil
}

func (i *issuer) Changed() <-chan struct{} { return i.state.Changed() }

func (i *issuer) Bundle() []byte {
	if ca := i.current().ca; ca != nil {
		return pemfile.EncodeBundle(ca.bundle)
	}
	return nil
}

func (i *issuer) Issue(template *x509.Certificate, lifetime time.Duration) ([]byte, error) {
	if err := i.Ready(); err != nil {
		return nil, err
	}
	return i.current().ca.issue(template, lifetime)
}
