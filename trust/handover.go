package trust

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"slices"
	"time"

	"github.com/certrotor/certrotor/internal/chain"
	"github.com/certrotor/certrotor/internal/wallclock"
)

const (
	// spread is the time for a stored caBundle to reach the cache of every API server.
	spread = 2 * time.Second
	// The old certificate is about to expire when this much is left, or half of
	// what was left when the new one came, so that the bundle always gets a start.
	lastMinutes = 5 * time.Minute
	// handoverPoll is how often a waiting certificate is judged again.
	handoverPoll = 100 * time.Millisecond
)

// handOver moves each new key pair into service when it is safe to.
func (w *Webhook) handOver(ctx context.Context) {
	for {
		changed, next := w.keys.Changed(), w.keys.Current()
		safe := w.awaitTrust(ctx, next)
		if safe {
			w.served.Store(next)
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return
		}
	}
}

// awaitTrust reports false if ctx ends or a newer pair arrives first.
func (w *Webhook) awaitTrust(ctx context.Context, next *tls.Certificate) bool {
	old := w.served.Load()
	if old == nil || old == next || w.sharesCA(old, next) {
		return true
	}
	log := w.log.With("issuer", next.Leaf.Issuer.String())
	log.Info("holding back the new certificate until every caBundle has its CA")
	expiry := chain.Leaf(old).NotAfter
	deadline := expiry.Add(-min(time.Until(expiry)/2, lastMinutes))
	var judged []*[][]*x509.Certificate
	var trustedAt time.Time
	for w.keys.Current() == next {
		// Verifying takes time, so it waits for a target to have been read again.
		if held := w.held(); !slices.Equal(held, judged) {
			judged = held
			if slices.ContainsFunc(w.syncer.targets, func(t *targetLoop) bool { return t.trusts(next) && !t.trusts(old) }) {
				log.Info("serving the new certificate, since a caBundle trusts it alone")
				return true
			}
			if slices.ContainsFunc(w.syncer.targets, func(t *targetLoop) bool { return !t.trusts(next) }) {
				trustedAt = time.Time{}
			} else if trustedAt.IsZero() {
				trustedAt = time.Now()
			}
		}
		switch {
		case !trustedAt.IsZero() && time.Since(trustedAt) >= spread:
			log.Info("serving the new certificate")
			return true
		case time.Now().After(deadline):
			log.Warn("serving the new certificate early, since the old one is about to expire")
			return true
		case !wallclock.Sleep(ctx, handoverPoll):
			return false
		}
	}
	return false
}

func (w *Webhook) held() (all []*[][]*x509.Certificate) {
	for _, out := range w.syncer.targets {
		all = append(all, out.held.Load())
	}
	return all
}

// sharesCA reports whether one CA of the source vouches for both pairs, so that a caller notices no change.
func (w *Webhook) sharesCA(a, b *tls.Certificate) bool {
	source := w.syncer.bundle.Load()
	return source != nil && slices.ContainsFunc(source.CAs, func(ca *x509.Certificate) bool {
		return verifies(a, ca) && verifies(b, ca)
	})
}

// trusts reports whether every caBundle of the target vouched for pair when it was last read.
func (t *targetLoop) trusts(pair *tls.Certificate) bool {
	held := t.held.Load()
	return held != nil && !slices.ContainsFunc(*held, func(cas []*x509.Certificate) bool { return !verifies(pair, cas...) })
}

func verifies(pair *tls.Certificate, cas ...*x509.Certificate) bool {
	options := x509.VerifyOptions{Roots: x509.NewCertPool(), Intermediates: x509.NewCertPool()}
	for _, ca := range cas {
		options.Roots.AddCert(ca)
	}
	for _, der := range pair.Certificate[1:] {
		if cert, err := x509.ParseCertificate(der); err == nil {
			options.Intermediates.AddCert(cert)
		}
	}
	_, err := pair.Leaf.Verify(options)
	return err == nil
}
