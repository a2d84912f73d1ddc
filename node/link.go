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

// A route is a kubeconfig made ready for use, with or without its user's credentials.
type route struct {
	*kubeconfig.File
	config *rest.Config
	pair   *tls.Certificate
}

// target presents the route's certificate if it has one, or else the one given.
func (r *route) target(certificate *tls.Certificate) connpool.Target {
	return connpool.Target{Config: r.config, Certificate: cmp.Or(r.pair, certificate)}
}

// routeTo has the user's credentials only if the node keeps no client certificate.
func (n *Node) routeTo(file *kubeconfig.File) (*route, error) {
	if !n.config.NoClient {
		config, err := file.Anonymous()
		return &route{file, config, nil}, err
	}
	// A certificate that is missing now may come later.
	pair, _ := file.Pair()
	config, err := file.WithToken()
	return &route{file, config, pair}, err
}

// A link sends requests along a route, which may change, and notes how they fare.
type link struct {
	*connpool.Transport
	route latest.Value[route]
	// trouble is set while the latest request failed to connect or to authenticate.
	trouble latest.Value[error]
	dialer  *connrotation.Dialer
	clock   *serverClock

	conn     *kube.Conn
	requests csr.Client
	nodes    *kube.Resource[*corev1.Node, *corev1.NodeList]
}

// newLink presents the route's certificate if it has one, or else that of the function.
func (n *Node) newLink(first *route, certificate func() *tls.Certificate) (l *link, err error) {
	dial := n.config.Dial
	if dial == nil {
		dial = (&net.Dialer{Timeout: connpool.ConnectTimeout}).DialContext
	}
	l = &link{dialer: connrotation.NewDialer(dial), clock: &n.clock}
	l.route.Store(first)
	l.Transport, err = connpool.New(func() connpool.Target { return l.route.Load().target(certificate()) }, l.dialer.DialContext)
	if err != nil {
		return nil, err
	}
	if l.conn, err = kube.Connect(l.restConfig()); err != nil {
		return nil, err
	}
	if l.requests, err = kube.CSRs().On(l.conn, ""); err != nil {
		return nil, err
	}
	l.nodes, err = kube.Nodes().On(l.conn, "")
	return l, err
}

func (l *link) restConfig() *rest.Config {
	config := new(rest.Config)
	l.Install(config)
	config.Transport = l
	return config
}

var errUnauthorized = errors.New("the API server does not accept the client certificate (401)")

func (l *link) RoundTrip(request *http.Request) (*http.Response, error) {
	response, err := l.Transport.RoundTrip(request)
	if err == nil {
		l.clock.observe(response)
	}
	switch {
	case errors.Is(request.Context().Err(), context.Canceled):
	case err != nil:
		l.trouble.Store(&err)
	case response.StatusCode == http.StatusUnauthorized:
		l.trouble.Store(&errUnauthorized)
	case response.StatusCode < http.StatusTooManyRequests:
		l.trouble.Store(nil)
	}
	return response, err
}

// close breaks every connection. A later request opens a new one.
func (l *link) close() {
	if l != nil {
		l.CloseIdleConnections() // This also ends the dials that are under way.
		l.dialer.CloseAll()
	}
}

// probe returns nil if the API server accepts the link's credentials.
func (n *Node) probe(ctx context.Context, l *link) error {
	ctx, cancel := context.WithTimeout(ctx, connpool.ConnectTimeout)
	defer cancel()
	_, err := l.nodes.Get(ctx, n.config.Name, metav1.GetOptions{})
	switch {
	case apierrors.IsUnauthorized(err):
		return errUnauthorized
	case apierrors.IsNotFound(err) || apierrors.IsForbidden(err):
		return nil
	}
	return err
}

// try probes a route on a new connection.
func (n *Node) try(ctx context.Context, candidate *route) error {
	l, err := n.newLink(candidate, n.ownCertificate)
	if err != nil {
		return err
	}
	defer l.close()
	return n.probe(ctx, l)
}

// isRefusal is true for a 401, and for the TLS alert of a proxy that checks client certificates.
func isRefusal(err error) bool {
	op, isNetwork := errors.AsType[*net.OpError](err)
	return errors.Is(err, errUnauthorized) || isNetwork && op.Op == "remote error"
}

func isUntrusted(err error) bool { return errors.As(err, new(*tls.CertificateVerificationError)) }
