// Package connpool carries API requests while the client certificate, the CAs or
// the server change. Each change gets new connections, and running requests
// finish on the old ones.
package connpool

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"reflect"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/client-go/transport"

	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/client-go/rest"
)

// ConnectTimeout bounds a dial, a handshake and the answer to a ping.
const ConnectTimeout = 10 * time.Second

// A Target is one server under one identity. A Config is read again only when its pointer changes.
type Target struct {
	Config *rest.Config
	// Certificate, if not nil, is presented in place of Config's.
	Certificate *tls.Certificate
}

// A Transport sends each request to the Target of that moment.
type Transport struct {
	// Origin is the server that requests are addressed to.
	Origin *url.URL
	target func() (Target, error)
	dial   func(ctx context.Context, network, address string) (net.Conn, error)

	mu   sync.Mutex
	pool *pool
}

// New checks the first Target, and sends nothing. A dial function takes the place of each Config's.
func New(target func() (Target, error), dial func(ctx context.Context, network, address string) (net.Conn, error)) (*Transport, error) {
	t := &Transport{target: target, dial: dial}
	first, err := t.current()
	if err != nil {
		return nil, err
	}
	t.Origin = first.server
	return t, nil
}

// RoundTrip implements [http.RoundTripper].
func (t *Transport) RoundTrip(request *http.Request) (*http.Response, error) {
	return t.send(request, func(p *pool) (http.RoundTripper, error) { return p.authenticated, nil })
}

func (t *Transport) send(request *http.Request, pick func(*pool) (http.RoundTripper, error)) (*http.Response, error) {
	var next http.RoundTripper
	p, err := t.current()
	if err == nil {
		next, err = pick(p)
	}
	if err != nil {
		return Fail(request, err)
	}
	response, err := next.RoundTrip(redirect(request, t.Origin, p.server))
	if _, untrusted := errors.AsType[*tls.CertificateVerificationError](err); untrusted {
		p.outdated.Store(true) // Its CA file may have changed.
	}
	return response, err
}

// A RoundTripFunc is a function as an [http.RoundTripper].
type RoundTripFunc func(*http.Request) (*http.Response, error)

// RoundTrip calls f.
func (f RoundTripFunc) RoundTrip(request *http.Request) (*http.Response, error) { return f(request) }

// Fail is how an [http.RoundTripper] returns an error without sending the request.
func Fail(request *http.Request, err error) (*http.Response, error) {
	if request.Body != nil {
		_ = request.Body.Close()
	}
	return nil, err
}

func (t *Transport) current() (*pool, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	target, err := t.target()
	if err != nil || t.pool != nil && t.pool.Target == target && !t.pool.outdated.Load() {
		return t.pool, err
	}
	next, err := t.newPool(target, t.pool)
	if err == nil {
		t.pool = next
	}
	return next, err
}

// redirect returns request, readdressed to server if it is addressed to origin.
func redirect(request *http.Request, origin, server *url.URL) *http.Request {
	if request.URL.Host != origin.Host || *server == *origin {
		return request
	}
	moved := request.Clone(request.Context())
	below := strings.TrimPrefix(request.URL.Path, strings.TrimSuffix(origin.Path, "/"))
	moved.Host, moved.URL.Scheme, moved.URL.Host = "", server.Scheme, server.Host
	moved.URL.Path, moved.URL.RawPath = strings.TrimSuffix(server.Path, "/")+below, ""
	return moved
}

// Handshake opens a new connection to a Target, and closes it. It sends no request.
func (t *Transport) Handshake(ctx context.Context, target Target) error {
	p, err := t.newPool(target, nil)
	if err != nil {
		return err
	}
	port := cmp.Or(p.server.Port(), map[string]string{"http": "80", "https": "443"}[p.server.Scheme])
	ctx, cancel := context.WithTimeout(ctx, 2*ConnectTimeout)
	defer cancel()
	conn, err := p.transport.NewClientConn(ctx, p.server.Scheme, net.JoinHostPort(p.server.Hostname(), port))
	if err == nil {
		_ = conn.Close()
	}
	return err
}

// CloseIdleConnections is what [http.Client.CloseIdleConnections] calls.
func (t *Transport) CloseIdleConnections() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.pool.transport.CloseIdleConnections()
}

// Install makes config send through t, exec and port-forward included. For those
// client-go ignores Transport: it builds an upgrader from the TLS fields and
// Proxy, and passes it to WrapTransport.
func (t *Transport) Install(config *rest.Config) {
	config.Host, config.Transport, config.Dial = t.Origin.String(), t, nil
	// With no TLS field set, an upgrader would have no tls.Config to fill in.
	config.TLSClientConfig = rest.TLSClientConfig{NextProtos: []string{"http/1.1"}}
	config.Proxy = func(request *http.Request) (*url.URL, error) {
		target, err := t.target()
		if err != nil {
			return nil, err
		}
		return proxyOf(target.Config)(request)
	}
	outer := config.WrapTransport
	config.WrapTransport = func(next http.RoundTripper) http.RoundTripper {
		if holder, isUpgrader := next.(utilnet.TLSClientConfigHolder); isUpgrader && holder.TLSClientConfig() != nil {
			return upgrader{t, next, holder.TLSClientConfig()}
		}
		return next
	}
	config.Wrap(outer)
}

// An upgrader opens one connection at a time, so its TLS settings can be changed before each.
type upgrader struct {
	transport *Transport
	next      http.RoundTripper
	tls       *tls.Config
}

func (u upgrader) RoundTrip(request *http.Request) (*http.Response, error) {
	return u.transport.send(request, func(p *pool) (http.RoundTripper, error) {
		from := p.transport.TLSClientConfig
		u.tls.RootCAs, u.tls.ServerName, u.tls.InsecureSkipVerify = from.RootCAs, from.ServerName, from.InsecureSkipVerify
		u.tls.GetClientCertificate = from.GetClientCertificate
		return rest.HTTPWrappersForConfig(p.Config, u.next)
	})
}

// A pool is the connections to one Target.
type pool struct {
	Target
	server        *url.URL
	settings      settings
	transport     *http.Transport
	authenticated http.RoundTripper
	outdated      atomic.Bool
}

// settings are all that a connection depends on. A token is not among them.
type settings struct {
	server, proxy string
	tls           transport.TLSConfig
	certificate   *tls.Certificate
}

// newPool takes over the connections of last, which may be nil, or closes those that are idle.
func (t *Transport) newPool(target Target, last *pool) (*pool, error) {
	server, _, urlErr := rest.DefaultServerUrlFor(target.Config)
	layers, err := target.Config.TransportConfig()
	if err := cmp.Or(urlErr, err); err != nil {
		return nil, err
	}
	tlsConfig, err := transport.TLSConfigFor(layers)
	if err != nil {
		return nil, err
	}
	tlsConfig = cmp.Or(tlsConfig, new(tls.Config))
	if target.Certificate != nil {
		tlsConfig.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return target.Certificate, nil }
	}
	dial, proxy := t.dial, proxyOf(target.Config)
	if dial == nil {
		dial = cmp.Or(layers.DialHolder, &transport.DialHolder{Dial: (&net.Dialer{Timeout: ConnectTimeout}).DialContext}).Dial
	}
	p := &pool{Target: target, server: server, transport: &http.Transport{
		Proxy: proxy, DialContext: dial, TLSClientConfig: tlsConfig, TLSHandshakeTimeout: ConnectTimeout,
		IdleConnTimeout: 90 * time.Second, MaxIdleConnsPerHost: 25, DisableCompression: target.Config.DisableCompression,
		ForceAttemptHTTP2: len(tlsConfig.NextProtos) != 1 || tlsConfig.NextProtos[0] == "h2",
		// Pings find a connection that has gone silent under a watch.
		HTTP2: &http.HTTP2Config{SendPingTimeout: 15 * time.Second, PingTimeout: ConnectTimeout},
	}}
	p.settings = settings{server.String(), fmt.Sprint(proxy(&http.Request{URL: server})), layers.TLS, target.Certificate}
	if last != nil && !last.outdated.Load() && reflect.DeepEqual(p.settings, last.settings) {
		p.transport = last.transport
	} else if last != nil {
		last.transport.CloseIdleConnections()
	}
	var next http.RoundTripper = p.transport
	if layers.Transport != nil {
		next = layers.Transport
	}
	p.authenticated, err = transport.HTTPWrappersForConfig(layers, next)
	return p, err
}

func proxyOf(config *rest.Config) func(*http.Request) (*url.URL, error) {
	if config.Proxy != nil {
		return config.Proxy
	}
	return utilnet.NewProxierWithNoProxyCIDR(http.ProxyFromEnvironment)
}
