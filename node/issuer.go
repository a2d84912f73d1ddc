package node

import (
	"bytes"
	"context"
	"crypto/x509"
	"errors"
	"slices"
	"time"

	"github.com/certrotor/certrotor/store"
)

// followIssuer replaces a serving certificate from a CA that the cluster has left
// behind, which shows first in a new client certificate.
func (n *Node) followIssuer(ctx context.Context, previous *x509.Certificate) {
	for ctx.Err() == nil {
		clientChanged := n.client.Changed()
		if client := n.ownCertificate(); client != nil {
			if serving := n.serving.Current(); serving != nil && n.leftBehind(serving.Leaf, previous, client.Leaf) {
				n.serving.SetRejected(serving, errors.New("the cluster signs with a new CA"))
			}
			previous = client.Leaf
		}
		select {
		case <-ctx.Done():
		case <-clientChanged:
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
