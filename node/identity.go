package node

import (
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"strings"

	certv1 "k8s.io/api/certificates/v1"

	"github.com/certrotor/certrotor/csr"
)

const userPrefix = "system:node:"

func (c Config) subject() pkix.Name {
	return pkix.Name{CommonName: userPrefix + c.Name, Organization: []string{"system:nodes"}}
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
	if cert != nil {
		if name, isNode := strings.CutPrefix(cert.Subject.CommonName, userPrefix); isNode {
			return name
		}
	}
	return ""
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
