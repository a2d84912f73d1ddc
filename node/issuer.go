package node

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"errors"
)

// checkIssuer replaces a serving certificate from a CA that the cluster has left
// behind, which shows first in a new client certificate.
func (n *Node) checkIssuer(client *tls.Certificate) {
	if client == nil || n.serving == nil {
		return
	}
	previous := n.checkedClient
	n.checkedClient = client.Leaf
	if serving := n.serving.Current(); serving != nil && leftBehind(serving.Leaf, previous, client.Leaf) {
		n.serving.SetRejected(serving, errors.New("the cluster signs with a new CA"))
	}
}

// leftBehind allows for a cluster that signs the two certificates with two CAs.
func leftBehind(serving, previous, client *x509.Certificate) bool {
	switch {
	case sameIssuer(serving, client):
		return false
	case previous != nil && !sameIssuer(previous, client):
		return true
	}
	// A restart forgets the previous one, but a rebuilt cluster's CA tends to keep its name.
	return bytes.Equal(serving.RawIssuer, client.RawIssuer) && serving.NotBefore.Before(client.NotBefore)
}

func sameIssuer(a, b *x509.Certificate) bool {
	return bytes.Equal(a.RawIssuer, b.RawIssuer) && bytes.Equal(a.AuthorityKeyId, b.AuthorityKeyId)
}
