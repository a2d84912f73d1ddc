package node

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/certrotor/certrotor/internal/pemfile"
)

// checkIssuer replaces a serving certificate from a CA that the cluster has left
// behind, which shows first in a new client certificate.
func (n *Node) checkIssuer(client *tls.Certificate) {
	if client == nil {
		return
	}
	previous := n.checkedClient
	if n.checkedClient = client.Leaf; n.serving == nil {
		return
	}
	if serving := n.serving.Current(); serving != nil && n.leftBehind(serving.Leaf, previous, client.Leaf) {
		n.serving.SetRejected(serving, errors.New("the cluster signs with a new CA"))
	}
}

// leftBehind allows for a cluster that signs the two certificates with two CAs.
func (n *Node) leftBehind(serving, previous, client *x509.Certificate) bool {
	switch {
	case sameIssuer(serving, client):
		return false
	case previous != nil && !sameIssuer(previous, client):
		return true
	}
	// A restart forgets the previous one. The older generations may show it, and
	// a rebuilt cluster's CA tends to keep its name.
	return !serving.NotBefore.After(client.NotBefore) && (bytes.Equal(serving.RawIssuer, client.RawIssuer) || n.signedAnOlderClient(serving))
}

func (n *Node) signedAnOlderClient(serving *x509.Certificate) bool {
	names, _ := fs.Glob(os.DirFS(n.config.Dir), ClientPrefix+"-[0-9]*.pem")
	return slices.ContainsFunc(names, func(name string) bool {
		contents, _ := pemfile.Load(filepath.Join(n.config.Dir, name))
		return len(contents.Certificates) > 0 && sameIssuer(contents.Certificates[0], serving)
	})
}

func sameIssuer(a, b *x509.Certificate) bool {
	return bytes.Equal(a.RawIssuer, b.RawIssuer) && bytes.Equal(a.AuthorityKeyId, b.AuthorityKeyId)
}
