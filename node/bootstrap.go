package node

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"strings"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/manager"
)

// clientFor picks the credentials for a client certificate's request.
func (n *Node) clientFor(current *tls.Certificate) (csr.Client, error) {
	if n.config.owns(current) {
		return n.api.requests, nil
	}
	return &bootstrapClient{node: n}, nil
}

// A bootstrapClient stays with the first credentials that can create its request.
type bootstrapClient struct {
	csr.Client
	node *Node
}

func (b *bootstrapClient) Create(ctx context.Context, request *certv1.CertificateSigningRequest, options metav1.CreateOptions,
) (*certv1.CertificateSigningRequest, error) {
	n := b.node
	if n.ownCertificate() != nil && n.probe(ctx, n.api) == nil {
		n.client.SetRejected(nil, nil)
		return nil, errors.New("the client certificate is accepted again")
	}
	var problems []string
	var outage error
	for _, path := range []string{n.config.BootstrapKubeconfig, n.config.Kubeconfig} {
		home, err := n.credentialsIn(path)
		if err == nil {
			b.Client, err = n.connectAs(home)
		}
		if err != nil {
			problems = append(problems, err.Error())
			continue
		}
		created, err := b.Client.Create(ctx, request, options)
		switch {
		case err == nil || apierrors.IsAlreadyExists(err):
			n.config.Logger.Info("bootstrapping", "credentials", path)
			n.link.moveTo(home)
			return created, err
		case apierrors.IsUnauthorized(err):
			problems = append(problems, path+": the API server does not accept its credentials (401)")
		case apierrors.IsForbidden(err):
			problems = append(problems, path+": "+err.Error())
		case outage == nil:
			outage = err
		}
	}
	if outage != nil {
		return nil, outage
	}
	return nil, fmt.Errorf("no usable credentials: %s; supply a bootstrap kubeconfig with a valid token", strings.Join(problems, "; "))
}

// credentialsIn reads a kubeconfig, and refuses credentials that cannot work.
func (n *Node) credentialsIn(path string) (*kubeconfig, error) {
	if path == "" {
		return nil, errors.New("no bootstrap kubeconfig is named")
	}
	k, err := readKubeconfig(path)
	if err != nil {
		return nil, err
	}
	switch other := nodeOf(k.pair); {
	case k.pairErr != nil:
		err = fmt.Errorf("its certificate: %w", k.pairErr)
	case k.pair == nil:
		err = errors.New("it has no token and no certificate")
	case time.Now().After(k.pair.Leaf.NotAfter):
		err = fmt.Errorf("its certificate expired at %s", k.pair.Leaf.NotAfter.Format(time.RFC3339))
	case other != "" && other != n.config.Name:
		err = fmt.Errorf("its certificate names another node, %q", other)
	case samePair(k.pair, n.client.Current()):
		err = errors.New("its certificate is no longer accepted")
	default:
		return k, nil
	}
	if k.pair = nil; k.hasToken() {
		return k, nil
	}
	return nil, fmt.Errorf("%s: %w", path, err)
}

func (n *Node) connectAs(home *kubeconfig) (csr.Client, error) {
	link := n.config.newLink(home, nil)
	n.setBootstrapLink(link)
	api, err := link.connect()
	return api.requests, err
}

func (n *Node) setBootstrapLink(link *link) {
	if old := n.bootstrapLink.Swap(link); old != nil {
		old.close()
	}
}

// awaitNewBootstrap cuts a back-off short when the bootstrap kubeconfig is
// replaced. It polls, because file events would stop testing/synctest's clock.
func (n *Node) awaitNewBootstrap(ctx context.Context) {
	for seen := modified(n.config.BootstrapKubeconfig); ctx.Err() == nil; {
		statusChanged := n.client.StatusChanged()
		var poll <-chan time.Time
		if n.client.Status().State == manager.BackingOff {
			if now := modified(n.config.BootstrapKubeconfig); now != seen {
				seen = now
				n.client.Retry()
			}
			poll = time.After(time.Second)
		}
		select {
		case <-ctx.Done():
		case <-statusChanged:
		case <-poll:
		}
	}
}
