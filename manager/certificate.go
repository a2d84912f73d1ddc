package manager

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/kube/csrobject"
	"github.com/certrotor/certrotor/internal/names"
	"github.com/certrotor/certrotor/store"
)

const (
	// clockSkew is how far the signer's clock may be ahead of ours.
	clockSkew = 5 * time.Minute
	// lastMoments is when any certificate beats the one in hand.
	lastMoments = time.Minute
)

// A holding is a certificate with what follows from it.
type holding struct {
	store.Entry
	due time.Time
	// names are in the certificate, requested were asked for, and lacking were asked for in vain.
	names, requested, lacking names.Set
	// shared marks the bootstrap pair, and outdated one made for another Spec.
	shared, outdated bool
}

func newHolding(entry store.Entry, config Config) (*holding, error) {
	pair, err := withLeaf(entry.Pair)
	if err != nil {
		return nil, err
	}
	entry.Pair = pair
	h := &holding{Entry: entry, due: config.Window.Due(pair.Leaf, entry.Received), names: names.Of(pair.Leaf), requested: entry.Requested}
	if len(h.requested) == 0 {
		h.requested = h.names
	}
	h.lacking = essential(h.requested, config.Spec).Without(h.names)
	h.outdated = checkUsages(pair.Leaf, config.Spec) != nil || entry.Signer != "" && entry.Signer != config.Spec.SignerName
	return h, nil
}

func withLeaf(pair *tls.Certificate) (*tls.Certificate, error) {
	if pair == nil || len(pair.Certificate) == 0 || pair.PrivateKey == nil {
		return nil, errors.New("the pair lacks a certificate or a key")
	}
	if pair.Leaf != nil {
		return pair, nil
	}
	parsed := *pair
	var err error
	parsed.Leaf, err = x509.ParseCertificate(pair.Certificate[0])
	return &parsed, err
}

// essential leaves out the subject of a certificate that only serves: clients
// ignore it, and many signers rewrite it.
func essential(set names.Set, spec csr.Spec) names.Set {
	_, purposes, _ := csrobject.Usages(spec.UsagesFor(nil))
	if hosts := set.Alternative(); len(hosts) > 0 && slices.Equal(purposes, []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}) {
		return hosts
	}
	return set
}

func (h *holding) expired(now time.Time) bool { return !now.Before(h.Pair.Leaf.NotAfter) }

func startsInFuture(leaf *x509.Certificate, now time.Time) bool {
	return leaf.NotBefore.After(now.Add(clockSkew))
}

// check reports why an answer cannot be used at all.
func (h *holding) check(spec csr.Spec, now time.Time) error {
	switch leaf := h.Pair.Leaf; {
	case h.expired(now):
		return fmt.Errorf("it expired at %s; check this host's clock and the CA's expiry", leaf.NotAfter.Format(time.RFC3339))
	case startsInFuture(leaf, now):
		return fmt.Errorf("it is not valid before %s; check this host's clock and the signer's", leaf.NotBefore.Format(time.RFC3339))
	default:
		return checkUsages(leaf, spec)
	}
}

// checkUsages follows X.509, where no list of usages allows them all.
func checkUsages(leaf *x509.Certificate, spec csr.Spec) error {
	// Without a key this leaves out key encipherment, which is optional.
	keyUsage, purposes, _ := csrobject.Usages(spec.UsagesFor(nil))
	allowed := leaf.KeyUsage == 0 || leaf.KeyUsage&keyUsage == keyUsage
	if len(leaf.ExtKeyUsage)+len(leaf.UnknownExtKeyUsage) > 0 && !slices.Contains(leaf.ExtKeyUsage, x509.ExtKeyUsageAny) {
		for _, purpose := range purposes {
			allowed = allowed && slices.Contains(leaf.ExtKeyUsage, purpose)
		}
	}
	if !allowed {
		return fmt.Errorf("it does not allow all of the usages %s", spec.UsagesFor(nil))
	}
	return nil
}

// beats reports whether h, still good for a while, has a wanted name that answer would lose.
func (h *holding) beats(answer *holding, wanted names.Set, now time.Time) bool {
	lost := wanted.Without(answer.names)
	aboutToExpire := !now.Before(h.due) && h.expired(now.Add(lastMoments))
	return len(lost.Without(h.names)) < len(lost) && !aboutToExpire && !h.outdated && !startsInFuture(h.Pair.Leaf, now)
}
