package node

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"slices"
	"time"

	certv1 "k8s.io/api/certificates/v1"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/names"
	"github.com/certrotor/certrotor/store"
)

func (c Config) subject() pkix.Name {
	return pkix.Name{CommonName: names.NodeUser + c.Name, Organization: []string{"system:nodes"}}
}

func (c Config) clientSpec() csr.Spec {
	return csr.Spec{SignerName: certv1.KubeAPIServerClientKubeletSignerName, Lifetime: c.Lifetime}
}

func (c Config) servingSpec() csr.Spec {
	return csr.Spec{SignerName: certv1.KubeletServingSignerName, Lifetime: c.Lifetime}
}

// owns reports whether pair is this node's. On a cloned image it is not.
func (c Config) owns(pair *tls.Certificate) bool { return pair != nil && nodeOf(pair.Leaf) == c.Name }

// nodeOf returns the node that cert names, if any.
func nodeOf(cert *x509.Certificate) string {
	if cert == nil {
		return ""
	}
	return names.NodeOf(cert.Subject)
}

// ownCertificate returns the client certificate if it is valid and this node's.
func (n *Node) ownCertificate() *tls.Certificate {
	if n.client != nil {
		if pair := n.client.Current(); n.config.owns(pair) {
			return pair
		}
	}
	return nil
}

// followIssuer replaces a serving certificate from a CA that the cluster has left
// behind, which shows first in a new client certificate.
func (n *Node) followIssuer(ctx context.Context, previous *x509.Certificate) {
	for range latest.Changes(ctx, n.client.Changed) {
		if client := n.ownCertificate(); client != nil {
			if serving := n.serving.Current(); serving != nil && n.leftBehind(serving.Leaf, previous, client.Leaf) {
				n.serving.SetRejected(serving, errors.New("the cluster signs with a new CA"))
			}
			previous = client.Leaf
		}
	}
}

// leftBehind allows for a cluster that signs the two certificates with two CAs.
func (n *Node) leftBehind(serving, previous, client *x509.Certificate) bool {
	signedServing := func(other *x509.Certificate) bool { return sameIssuer(other, serving) }
	switch {
	case signedServing(client):
		return false
	case previous != nil && !sameIssuer(previous, client):
		// One from a CA of its own that was renewed with the client certificate stays.
		return signedServing(previous) || client.NotBefore.Sub(serving.NotBefore) > time.Minute
	}
	// A restart forgets the previous one. The older generations may show it, and
	// a rebuilt cluster's CA tends to keep its name.
	return !serving.NotBefore.After(client.NotBefore) &&
		(bytes.Equal(serving.RawIssuer, client.RawIssuer) || slices.ContainsFunc(store.Generations(n.config.files(ClientPrefix)), signedServing))
}

func sameIssuer(a, b *x509.Certificate) bool {
	return bytes.Equal(a.RawIssuer, b.RawIssuer) && bytes.Equal(a.AuthorityKeyId, b.AuthorityKeyId)
}
