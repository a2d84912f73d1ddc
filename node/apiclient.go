package node

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/http"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/connrotation"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/connpool"
	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/kubeconfig"
	"github.com/certrotor/certrotor/internal/latest"
)

// An endpoint is a kubeconfig made ready for use, with or without its user's credentials.
type endpoint struct {
	*kubeconfig.File
	config *rest.Config
	pair   *tls.Certificate
}

// target presents the endpoint's certificate if it has one, or else the one given.
func (e *endpoint) target(certificate *tls.Certificate) connpool.Target {
	return connpool.Target{Config: e.config, Certificate: cmp.Or(e.pair, certificate)}
}

// endpointOf has the user's credentials only if the node keeps no client certificate.
func (n *Node) endpointOf(file *kubeconfig.File) (*endpoint, error) {
	if !n.config.NoClient {
		config, err := file.Anonymous()
		return &endpoint{file, config, nil}, err
	}
	// A certificate that is missing now may come later.
	pair, _ := file.Pair()
	config, err := file.WithToken()
	return &endpoint{file, config, pair}, err
}

// An apiClient sends requests to an endpoint, which may change, and notes how they fare.
type apiClient struct {
	*connpool.Transport
	endpoint latest.Value[endpoint]
	// lastErr is set while the latest request failed to connect or to authenticate.
	lastErr latest.Value[error]
	dialer  *connrotation.Dialer
	clock   *serverClock

	conn     *kube.Conn
	requests csr.Client
	nodes    *kube.Resource[*corev1.Node, *corev1.NodeList]
}

// newAPIClient presents the endpoint's certificate if it has one, or else that of the function.
func (n *Node) newAPIClient(first *endpoint, certificate func() *tls.Certificate) (api *apiClient, err error) {
	dial := n.config.Dial
	if dial == nil {
		dial = (&net.Dialer{Timeout: connpool.ConnectTimeout}).DialContext
	}
	api = &apiClient{dialer: connrotation.NewDialer(dial), clock: &n.clock}
	api.endpoint.Store(first)
	api.Transport, err = connpool.New(func() (connpool.Target, error) { return api.endpoint.Load().target(certificate()), nil }, api.dialer.DialContext)
	if err != nil {
		return nil, err
	}
	if api.conn, err = kube.Connect(api.restConfig()); err != nil {
		return nil, err
	}
	api.requests, api.nodes = kube.CSRs().On(api.conn, ""), kube.Nodes().On(api.conn, "")
	return api, nil
}

func (api *apiClient) restConfig() *rest.Config {
	config := new(rest.Config)
	api.Install(config)
	config.Transport = api
	return config
}

var errUnauthorized = errors.New("the API server does not accept the client certificate (401)")

func (api *apiClient) RoundTrip(request *http.Request) (*http.Response, error) {
	response, err := api.Transport.RoundTrip(request)
	if err == nil {
		api.clock.observe(response)
	}
	switch {
	case errors.Is(request.Context().Err(), context.Canceled):
	case err != nil:
		api.lastErr.Store(&err)
	case response.StatusCode == http.StatusUnauthorized:
		api.lastErr.Store(&errUnauthorized)
	case response.StatusCode < http.StatusTooManyRequests:
		api.lastErr.Store(nil)
	}
	return response, err
}

// close breaks every connection. A later request opens a new one.
func (api *apiClient) close() {
	if api != nil {
		api.CloseIdleConnections() // This also ends the dials that are under way.
		api.dialer.CloseAll()
	}
}

// probe returns nil if the API server accepts the apiClient's credentials.
func (n *Node) probe(ctx context.Context, api *apiClient) error {
	ctx, cancel := context.WithTimeout(ctx, connpool.ConnectTimeout)
	defer cancel()
	_, err := api.nodes.Get(ctx, n.config.Name, metav1.GetOptions{})
	switch {
	case apierrors.IsUnauthorized(err):
		return errUnauthorized
	case apierrors.IsNotFound(err) || apierrors.IsForbidden(err):
		return nil
	}
	return err
}

// try probes an endpoint on a new connection.
func (n *Node) try(ctx context.Context, candidate *endpoint) error {
	api, err := n.newAPIClient(candidate, n.ownCertificate)
	if err != nil {
		return err
	}
	defer api.close()
	return n.probe(ctx, api)
}

// isRefusal is true for a 401, and for the TLS alert of a proxy that checks client certificates.
func isRefusal(err error) bool {
	op, isNetwork := errors.AsType[*net.OpError](err)
	return errors.Is(err, errUnauthorized) || isNetwork && op.Op == "remote error"
}

func isUntrusted(err error) bool { return errors.As(err, new(*tls.CertificateVerificationError)) }
