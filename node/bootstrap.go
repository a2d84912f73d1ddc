package node

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/hostkey"
	"github.com/certrotor/certrotor/internal/chain"
	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/kubeconfig"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/manager"
)

// enrolment is what the latest bootstrap has done.
type enrolment struct {
	// tried is the bootstrap kubeconfig as it was then, and api the last one that it opened.
	tried atomic.Pointer[bootstrapReading]
	api   atomic.Pointer[apiClient]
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
	if n.config.Rescue != nil && n.ownCertificate() == nil {
		return n.config.Rescue, nil
	}
	if !n.config.owns(current) {
		return &bootstrapClient{node: n}, nil
	}
	if n.config.HostKey != nil && n.config.BootstrapKubeconfig != "" {
		return &renewingHost{n.withProof(n.api), n}, nil
	}
	return n.withProof(n.api), nil
}

// A renewingHost turns to the shared credential if its certificate may not write, as after the host was removed and added again.
type renewingHost struct {
	csr.Client
	node *Node
}

func (h *renewingHost) Create(ctx context.Context, request *certv1.CertificateSigningRequest, options metav1.CreateOptions,
) (*certv1.CertificateSigningRequest, error) {
	created, err := h.Client.Create(ctx, request, options)
	if !apierrors.IsForbidden(err) || len(options.DryRun) > 0 {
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
	if len(options.DryRun) > 0 {
		return b.Client.Create(ctx, request, options)
	}
	n := b.node
	if n.ownCertificate() != nil {
		if err := n.probe(ctx, n.api); err == nil {
			return nil, errors.New("the client certificate is accepted again")
		}
	}
	n.enrolment.tried.Store(n.readBootstrap())
	var problems []string
	var outage, forbidden error
	for _, path := range []string{n.config.BootstrapKubeconfig, n.config.Kubeconfig} {
		api, err := n.connectAs(path)
		if err != nil {
			problems = append(problems, err.Error())
			continue
		}
		b.Client = n.withProof(api)
		created, err := b.Client.Create(ctx, request, options)
		switch {
		case err == nil || apierrors.IsAlreadyExists(err):
			n.config.Logger.Info("bootstrapping", "credentials", path)
			n.enrolment.file.Store(api.endpoint.Load().File)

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

// connectAs opens an apiClient with the credentials in a kubeconfig, and closes the last such apiClient.
func (n *Node) connectAs(path string) (*apiClient, error) {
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
	api, err := n.newAPIClient(&endpoint{file, config, pair}, func() *tls.Certificate { return nil })
	if err == nil {
		n.enrolment.api.Swap(api).close()
	}
	return api, err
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

// A bootstrapReading is the bootstrap kubeconfig with its credentials. Its file is nil if it cannot be read.
type bootstrapReading struct {
	file  *kubeconfig.File
	token string
	pair  *tls.Certificate
}

func (n *Node) readBootstrap() *bootstrapReading {
	file, err := kubeconfig.Read(n.config.BootstrapKubeconfig)
	if err != nil {
		return new(bootstrapReading)
	}
	token, _ := file.Token()
	pair, _ := file.Pair()
	return &bootstrapReading{file, token, pair}
}

// supersedeBootstrap follows a change of the files. An approver judges a request
// by who filed it, so new credentials make a new request.
func (n *Node) supersedeBootstrap() {
	old := n.enrolment.tried.Load()
	if old == nil || !n.isBootstrapping() {
		return
	}
	now := n.readBootstrap()
	if now.file == nil || old.file != nil && old.file.SameAddress(now.file) && old.file.SameUser(now.file) && old.token == now.token && samePair(old.pair, now.pair) {
		n.client.Retry()
		return
	}
	n.enrolment.tried.Store(now)
	n.client.Supersede()
}

// withProof returns api's client for a client certificate's request.
func (n *Node) withProof(api *apiClient) csr.Client {
	if n.config.HostKey == nil {
		return api.requests
	}
	cluster := func(ctx context.Context) (string, error) { return n.clusterID(ctx, api) }
	return hostkey.Prover{Key: n.config.HostKey, Now: n.clock.Now, Cluster: cluster}.Wrap(api.requests)
}

// clusterID asks the API server only if the kubeconfig has no ID, or if the approver has refused the last one.
func (n *Node) clusterID(ctx context.Context, api *apiClient) (string, error) {
	id := hostkey.ClusterID(api.endpoint.Load().Cluster)
	if learned := n.enrolment.clusterID.Load(); learned != nil {
		id = *learned
	}
	denial, denied := errors.AsType[*csr.Error](n.client.Status().Err)
	if id != "" && (!denied || denial.Reason != hostkey.WrongCluster) {
		return id, nil
	}
	system, err := kube.Namespaces().On(api.conn, "").Get(ctx, metav1.NamespaceSystem, metav1.GetOptions{})
	if err != nil {
		return "", err
	}
	n.enrolment.clusterID.Store(new(string(system.UID)))
	return string(system.UID), nil
}

// notableSkew is well above the rounding of a Date header and the time of a reply.
const notableSkew = time.Minute

// A serverClock is the host's clock, or the API server's while the two disagree.
type serverClock struct{ correction atomic.Pointer[clockReading] }

// A clockReading ages by the monotonic clock, so it stays right when the host's clock is set.
type clockReading struct{ date, taken time.Time }

func (c *serverClock) observe(response *http.Response) {
	date, err := http.ParseTime(response.Header.Get("Date"))
	switch {
	case err != nil:
	case time.Since(date).Abs() < notableSkew:
		c.correction.Store(nil)
	case c.Since(date).Abs() >= notableSkew:
		c.correction.Store(&clockReading{date, time.Now()})
	}
}

func (c *serverClock) Now() time.Time {
	if reading := c.correction.Load(); reading != nil {
		return reading.date.Add(time.Since(reading.taken))
	}
	return time.Now()
}

func (c *serverClock) Since(t time.Time) time.Duration { return c.Now().Sub(t) }
