package manager

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/certrotor/certrotor/internal/chain"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/kube/csrobject"
	"github.com/certrotor/certrotor/internal/names"
	"github.com/certrotor/certrotor/store"
)

const (
	// clockSkew is how far the signer's clock may be ahead of ours.
	clockSkew = 5 * time.Minute
	// lastMoments is when any certificate beats the current one.
	lastMoments = time.Minute
)

// A certificate is a stored entry with what follows from it.
type certificate struct {
	store.Entry
	// leaf has the validity of the whole chain.
	leaf *x509.Certificate
	due  time.Time
	// names are in the certificate, requested were asked for, and lacking were asked for in vain.
	names, requested, lacking names.Set
	// shared marks the bootstrap pair, and outdated one made for another Spec.
	shared, outdated bool
}

func newCertificate(entry store.Entry, config Config) (*certificate, error) {
	pair, err := withLeaf(entry.Pair)
	if err != nil {
		return nil, err
	}
	entry.Pair = pair
	leaf := chain.Leaf(pair)
	c := &certificate{Entry: entry, leaf: leaf, due: config.Window.Due(leaf, entry.Received), names: names.Of(leaf), requested: entry.Requested}
	if len(c.requested) == 0 {
		c.requested = c.names
	}
	c.lacking = essential(c.requested, config).Without(c.names)
	c.outdated = !config.Lenient && checkUsages(pair.Leaf, config.Spec) != nil || entry.Signer != "" && entry.Signer != config.Spec.SignerName
	return c, nil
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

// wasRequested reports whether c was issued for these names. Another program's
// certificate does not say which raw parts were asked for.
func (c *certificate) wasRequested(wanted names.Set) bool {
	return slices.Equal(c.requested, wanted) || len(c.Requested) == 0 && slices.Equal(c.names, withoutRaw(wanted))
}

// hasSubject reports whether c was issued for the subject among these names.
func (c *certificate) hasSubject(wanted names.Set) bool {
	return slices.Equal(c.requested.Without(c.requested.Alternative()), wanted.Without(wanted.Alternative()))
}

func withoutRaw(set names.Set) names.Set {
	return slices.DeleteFunc(slices.Clone(set), func(name string) bool { return strings.HasPrefix(name, csrobject.RawName) })
}

// essential leaves out the subject of a certificate that only serves: clients
// ignore it, and many signers rewrite it.
func essential(set names.Set, config Config) names.Set {
	set = slices.DeleteFunc(withoutRaw(set), func(name string) bool {
		return config.Lenient && !slices.ContainsFunc([]string{"CN=", "O=", "DNS:", "IP:"}, func(kind string) bool { return strings.HasPrefix(name, kind) })
	})
	_, purposes, _ := csrobject.Usages(config.Spec.UsagesFor(nil))
	if hosts := set.Alternative(); len(hosts) > 0 && slices.Equal(purposes, []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}) {
		return hosts
	}
	return set
}

func (c *certificate) expired(now time.Time) bool { return !now.Before(c.leaf.NotAfter) }

func startsInFuture(leaf *x509.Certificate, now time.Time) bool {
	return leaf.NotBefore.After(now.Add(clockSkew))
}

// check reports why an answer cannot be used at all.
func (c *certificate) check(now time.Time) error {
	switch leaf := c.leaf; {
	case c.expired(now):
		return fmt.Errorf("it expired at %s; check this host's clock and the CA's expiry", leaf.NotAfter.Format(time.RFC3339))
	case startsInFuture(leaf, now):
		return fmt.Errorf("it is not valid before %s; check this host's clock and the signer's", leaf.NotBefore.Format(time.RFC3339))
	}
	return nil
}

// checkUsages follows X.509, where no list of usages allows them all.
func checkUsages(leaf *x509.Certificate, spec csr.Spec) error {
	keyUsage, purposes, _ := csrobject.Usages(spec.UsagesFor(nil))
	keyUsage &^= x509.KeyUsageKeyEncipherment // Signers drop it for keys that cannot encipher.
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

// beats reports whether c, still good for a while, has a wanted name that answer would lose.
func (c *certificate) beats(answer *certificate, wanted names.Set, now time.Time) bool {
	lost := wanted.Without(answer.names)
	aboutToExpire := !now.Before(c.due) && c.expired(now.Add(lastMoments))
	return len(lost.Without(c.names)) < len(lost) && !aboutToExpire && !c.outdated && !startsInFuture(c.leaf, now)
}

func (c *certificate) lackingError() error { return fmt.Errorf("the signer left out %s", c.lacking) }
