package trust

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"slices"
	"time"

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
		if next != w.served.Load() && w.awaitTurn(ctx, next) {
			w.served.Store(next)
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return
		}
	}
}

// awaitTurn reports false if ctx ends or a newer pair arrives first.
func (w *Webhook) awaitTurn(ctx context.Context, next *tls.Certificate) bool {
	old := w.served.Load()
	if old == nil || w.sharesCA(old, next) {
		return true
	}
	log := w.log.With("issuer", next.Leaf.Issuer.String())
	log.Info("holding back the new certificate until every caBundle has its CA")
	lastCall := old.Leaf.NotAfter.Add(-min(time.Until(old.Leaf.NotAfter)/2, lastMinutes))
	var judged []*[]entries
	var trustedAt time.Time
	for w.keys.Current() == next {
		// Verifying takes time, so it waits for a target to have been read again.
		if held := w.held(); !slices.Equal(held, judged) {
			judged = held
			if slices.ContainsFunc(w.syncer.outlets, func(o *outlet) bool { return o.trusts(next) && !o.trusts(old) }) {
				log.Info("serving the new certificate, since a caBundle trusts it alone")
				return true
			}
			if slices.ContainsFunc(w.syncer.outlets, func(o *outlet) bool { return !o.trusts(next) }) {
				trustedAt = time.Time{}
			} else if trustedAt.IsZero() {
				trustedAt = time.Now()
			}
		}
		switch {
		case !trustedAt.IsZero() && time.Since(trustedAt) >= spread:
			log.Info("serving the new certificate")
			return true
		case time.Now().After(lastCall):
			log.Warn("serving the new certificate early, since the old one is about to expire")
			return true
		case !wallclock.Sleep(ctx, handoverPoll):
			return false
		}
	}
	return false
}

func (w *Webhook) held() (all []*[]entries) {
	for _, out := range w.syncer.outlets {
		all = append(all, out.held.Load())
	}
	return all
}

// sharesCA reports whether one CA of the source vouches for both pairs, so that a caller notices no change.
func (w *Webhook) sharesCA(a, b *tls.Certificate) bool {
	source := w.syncer.bundle.Load()
	return source != nil && slices.ContainsFunc(source.cas, func(ca *x509.Certificate) bool {
		return verifies(a, entries{{ca: ca}}) && verifies(b, entries{{ca: ca}})
	})
}

// trusts reports whether every caBundle of the target vouched for pair when it was last read.
func (o *outlet) trusts(pair *tls.Certificate) bool {
	held := o.held.Load()
	return held != nil && !slices.ContainsFunc(*held, func(cas entries) bool { return !verifies(pair, cas) })
}

func verifies(pair *tls.Certificate, cas entries) bool {
	options := x509.VerifyOptions{Roots: x509.NewCertPool(), Intermediates: x509.NewCertPool()}
	for _, e := range cas {
		options.Roots.AddCert(e.ca)
	}
	for _, der := range pair.Certificate[1:] {
		if cert, err := x509.ParseCertificate(der); err == nil {
			options.Intermediates.AddCert(cert)
		}
	}
	_, err := pair.Leaf.Verify(options)
	return err == nil
}
