package node

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"net/url"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/connrotation"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/latest"
)

// A link is the way to the API server. It starts new connections whenever the
// server or the certificate changes, and lets running requests finish on the old ones.
type link struct {
	// origin is the server that requests are addressed to, wherever home is by now.
	origin *url.URL
	home   latest.Value[kubeconfig]
	// certificate is the one to present. If it is nil, home's own credentials are used.
	certificate func() *tls.Certificate
	dialer      *connrotation.Dialer
	// trouble is set while the latest request failed to connect or to authenticate.
	trouble latest.Value[error]

	mu   sync.Mutex
	pool *pool
}

var errUnauthorized = errors.New("the API server does not accept the client certificate (401)")

func (c Config) newLink(home *kubeconfig, certificate func() *tls.Certificate) *link {
	dial := c.Dial
	if dial == nil {
		dial = (&net.Dialer{Timeout: connectTimeout}).DialContext
	}
	l := &link{origin: home.server, certificate: certificate, dialer: connrotation.NewDialer(dial)}
	l.home.Store(home)
	return l
}

func (l *link) restConfig() *rest.Config { return &rest.Config{Host: l.origin.String(), Transport: l} }

func (l *link) RoundTrip(request *http.Request) (*http.Response, error) {
	pool, err := l.currentPool()
	if err != nil {
		if request.Body != nil {
			_ = request.Body.Close()
		}
		l.trouble.Store(&err)
		return nil, err
	}
	response, err := pool.RoundTrip(l.redirect(request, pool.home.server))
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

func (l *link) currentPool() (*pool, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	home, withUser := l.home.Load(), l.certificate == nil
	pair := home.pair
	if !withUser {
		pair = l.certificate()
	}
	if old := l.pool; old != nil {
		if samePair(old.pair, pair) && old.home.sameServer(home) && (!withUser || old.home.sameUser(home)) {
			return old, nil
		}
		old.transport.CloseIdleConnections()
	}
	var err error
	l.pool, err = newPool(home, withUser, pair, l.dialer)
	return l.pool, err
}

func (l *link) redirect(request *http.Request, server *url.URL) *http.Request {
	if request.URL.Host != l.origin.Host || *server == *l.origin {
		return request
	}
	moved := request.Clone(request.Context())
	below := strings.TrimPrefix(request.URL.Path, strings.TrimSuffix(l.origin.Path, "/"))
	moved.Host, moved.URL.Scheme, moved.URL.Host = "", server.Scheme, server.Host
	moved.URL.Path, moved.URL.RawPath = strings.TrimSuffix(server.Path, "/")+below, ""
	return moved
}

// reread follows an edit of the home kubeconfig, or of a file that it names,
// and reports whether the server is another one now.
func (l *link) reread() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	old := l.home.Load()
	home, err := readKubeconfig(old.path)
	if err == nil {
		l.home.Store(home)
	}
	return err == nil && !home.sameServer(old)
}

func (l *link) moveTo(home *kubeconfig) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.home.Store(home)
}

// CloseIdleConnections is what [http.Client.CloseIdleConnections] calls.
func (l *link) CloseIdleConnections() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.pool != nil {
		l.pool.transport.CloseIdleConnections()
	}
}

// close breaks every connection. A later request opens a new one.
func (l *link) close() { l.dialer.CloseAll() }

// api is the two resources that a node uses.
type api struct {
	requests csr.Client
	nodes    *kube.Resource[*corev1.Node, *corev1.NodeList]
}

func (l *link) connect() (api, error) {
	conn, err := kube.Connect(l.restConfig())
	if err != nil {
		return api{}, err
	}
	requests, requestsErr := kube.CSRs().On(conn, "")
	nodes, nodesErr := kube.Nodes().On(conn, "")
	return api{requests, nodes}, cmp.Or(requestsErr, nodesErr)
}
