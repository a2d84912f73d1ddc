package node

import (
	"cmp"
	"crypto/tls"
	"net/http"
	"time"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/connrotation"
)

const connectTimeout = 10 * time.Second

// A pool is the connections to one server under one identity.
type pool struct {
	http.RoundTripper
	transport *http.Transport
	home      *kubeconfig
	pair      *tls.Certificate
}

func newPool(home *kubeconfig, withUser bool, pair *tls.Certificate, dialer *connrotation.Dialer) (*pool, error) {
	config, err := home.restConfig(withUser)
	if err != nil {
		return nil, err
	}
	tlsConfig, err := rest.TLSConfigFor(config)
	if err != nil {
		return nil, err
	}
	tlsConfig = cmp.Or(tlsConfig, new(tls.Config))
	if pair != nil {
		tlsConfig.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return pair, nil }
	}
	transport := &http.Transport{
		Proxy: config.Proxy, DialContext: dialer.DialContext, TLSClientConfig: tlsConfig, TLSHandshakeTimeout: connectTimeout,
		ForceAttemptHTTP2: true, IdleConnTimeout: 90 * time.Second, DisableCompression: config.DisableCompression,
		// Pings find a connection that has gone silent under a watch.
		HTTP2: &http.HTTP2Config{SendPingTimeout: 15 * time.Second, PingTimeout: connectTimeout},
	}
	if transport.Proxy == nil {
		transport.Proxy = http.ProxyFromEnvironment
	}
	authenticated, err := rest.HTTPWrappersForConfig(config, transport)
	if err != nil {
		return nil, err
	}
	return &pool{RoundTripper: authenticated, transport: transport, home: home, pair: pair}, nil
}
