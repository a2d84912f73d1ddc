package node

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/chain"
	"github.com/certrotor/certrotor/internal/kubeconfig"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/manager"
)

// enrolment is what the latest bootstrap has done.
type enrolment struct {
	// tried is the bootstrap kubeconfig as it was then, and link the last one that it opened.
	tried atomic.Pointer[bootstrapReading]
	link  atomic.Pointer[link]
	// file is the kubeconfig whose credentials filed the request.
	file latest.Value[kubeconfig.File]
	// clusterID is the one that the API server gave for a proof.
	clusterID atomic.Pointer[string]
}

func (n *Node) isBootstrapping() bool {
	return n.client != nil && (n.ownCertificate() == nil || n.client.Status().Reason == manager.Rejected)
}

// clientFor picks the credentials for a client certificate's request.
func (n *Node) clientFor(current *tls.Certificate) (csr.Client, error) {
	if !n.config.owns(current) {
		return &bootstrapClient{node: n}, nil
	}
	if n.config.HostKey != nil && n.config.BootstrapKubeconfig != "" {
		return &renewingHost{n.withProof(n.link), n}, nil
	}
	return n.withProof(n.link), nil
}

// A renewingHost turns to the shared credential if its certificate may not write, as after the host was removed and added again.
type renewingHost struct {
	csr.Client
	node *Node
}

func (h *renewingHost) Create(ctx context.Context, request *certv1.CertificateSigningRequest, options metav1.CreateOptions,
) (*certv1.CertificateSigningRequest, error) {
	created, err := h.Client.Create(ctx, request, options)
	if !apierrors.IsForbidden(err) {
		return created, err
	}
	shared, sharedErr := h.node.connectAs(h.node.config.BootstrapKubeconfig)
	if sharedErr != nil {
		return nil, err
	}
	h.Client = h.node.withProof(shared)
	return h.Client.Create(ctx, request, options)
}

// A bootstrapClient stays with the first credentials that can create its request.
type bootstrapClient struct {
	csr.Client
	node *Node
}

func (b *bootstrapClient) Create(ctx context.Context, request *certv1.CertificateSigningRequest, options metav1.CreateOptions,
) (*certv1.CertificateSigningRequest, error) {
	n := b.node
	if n.ownCertificate() != nil {
		if err := n.probe(ctx, n.link); err == nil {
			return nil, errors.New("the client certificate is accepted again")
		}
	}
	n.enrolment.tried.Store(n.readBootstrap())
	var problems []string
	var outage, forbidden error
	for _, path := range []string{n.config.BootstrapKubeconfig, n.config.Kubeconfig} {
		l, err := n.connectAs(path)
		if err != nil {
			problems = append(problems, err.Error())
			continue
		}
		b.Client = n.withProof(l)
		created, err := b.Client.Create(ctx, request, options)
		switch {
		case err == nil || apierrors.IsAlreadyExists(err):
			n.config.Logger.Info("bootstrapping", "credentials", path)
			n.enrolment.file.Store(l.route.Load().File)
			if err != nil && filedWithAnotherToken(ctx, l, request.Name) {
				n.client.Supersede()
			}
			return created, err
		case apierrors.IsUnauthorized(err):
			problems = append(problems, path+": the API server does not accept its credentials (401)")
		case apierrors.IsForbidden(err):
			problems, forbidden = append(problems, path+": "+err.Error()), err
		case outage == nil:
			outage = err
		}
	}
	if outage != nil {
		return nil, outage
	}
	return nil, &credentialsError{problems, forbidden}
}

// A credentialsError has each kubeconfig's problem, and wraps a refusal by RBAC if there was one.
type credentialsError struct {
	problems  []string
	forbidden error
}

func (e *credentialsError) Error() string {
	return "no usable credentials: " + strings.Join(e.problems, "; ") + "; supply a bootstrap kubeconfig with a valid token"
}

func (e *credentialsError) Unwrap() error { return e.forbidden }

// connectAs opens a link with the credentials in a kubeconfig, and closes the last such link.
func (n *Node) connectAs(path string) (*link, error) {
	if path == "" {
		return nil, errors.New("no bootstrap kubeconfig is named")
	}
	file, err := n.read(path)
	if err != nil {
		return nil, err
	}
	pair, err := n.usablePair(file)
	if err != nil && !file.HasToken() {
		return nil, err
	}
	config, err := file.WithToken()
	if err != nil {
		return nil, err
	}
	l, err := n.newLink(&route{file, config, pair}, func() *tls.Certificate { return nil })
	if err == nil {
		n.enrolment.link.Swap(l).close()
	}
	return l, err
}

// usablePair returns file's certificate, or why that cannot work.
func (n *Node) usablePair(file *kubeconfig.File) (*tls.Certificate, error) {
	pair, err := n.config.pairOutsideStore(file)
	if err != nil {
		return nil, err
	}
	own := n.client.Status().Certificate
	cert, problem := own, "is no longer accepted"
	if pair != nil {
		cert = chain.Leaf(pair)
	}
	switch other := nodeOf(cert); {
	case pair == nil && !n.config.namesStore(file):
		return nil, fmt.Errorf("%s: it has no token and no certificate", file.Path)
	case cert == nil:
		problem = "is missing"
	case n.clock.Now().After(cert.NotAfter):
		problem = "expired at " + cert.NotAfter.Format(time.RFC3339)
	case other != "" && other != n.config.Name:
		problem = fmt.Sprintf("names another node, %q", other)
	case !cert.Equal(own):
		return pair, nil
	}
	return nil, fmt.Errorf("%s: its certificate %s", file.Path, problem)
}
