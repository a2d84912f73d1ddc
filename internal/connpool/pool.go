package connpool

import (
	"cmp"
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"net/url"
	"sync/atomic"
	"time"

	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/client-go/rest"
)

// A pool is the connections to one Target.
type pool struct {
	Target
	server        *url.URL
	transport     *http.Transport
	authenticated http.RoundTripper
	outdated      atomic.Bool
}

func newPool(target Target, dial func(ctx context.Context, network, address string) (net.Conn, error)) (*pool, error) {
	server, _, urlErr := rest.DefaultServerUrlFor(target.Config)
	tlsConfig, err := rest.TLSConfigFor(target.Config)
	if err := cmp.Or(urlErr, err); err != nil {
		return nil, err
	}
	tlsConfig = cmp.Or(tlsConfig, new(tls.Config))
	if target.Certificate != nil {
		tlsConfig.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return target.Certificate, nil }
	}
	p := &pool{Target: target, server: server, transport: &http.Transport{
		Proxy: proxyOf(target.Config), DialContext: dial, TLSClientConfig: tlsConfig, TLSHandshakeTimeout: ConnectTimeout,
		IdleConnTimeout: 90 * time.Second, DisableCompression: target.Config.DisableCompression,
		ForceAttemptHTTP2: len(tlsConfig.NextProtos) != 1 || tlsConfig.NextProtos[0] == "h2",
		// Pings find a connection that has gone silent under a watch.
		HTTP2: &http.HTTP2Config{SendPingTimeout: 15 * time.Second, PingTimeout: ConnectTimeout},
	}}
	if p.authenticated, err = rest.HTTPWrappersForConfig(target.Config, p.transport); err != nil {
		return nil, err
	}
	return p, nil
}

// closeIdle does nothing for a nil pool.
func (p *pool) closeIdle() {
	if p != nil {
		p.transport.CloseIdleConnections()
	}
}

func proxyOf(config *rest.Config) func(*http.Request) (*url.URL, error) {
	if config.Proxy != nil {
		return config.Proxy
	}
	return utilnet.NewProxierWithNoProxyCIDR(http.ProxyFromEnvironment)
}
