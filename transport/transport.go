// Package transport makes an API client follow a rotating client certificate.
//
// The API server authenticates each request, so a connection that presented a
// certificate gets 401 once that has expired. Here each certificate gets new
// connections, and running requests, such as watches, finish on the old ones.
package transport

import (
	"crypto/tls"
	"errors"

	"k8s.io/client-go/rest"

	"github.com/certrotor/certrotor/internal/connpool"
)

// A Source has a client certificate, as a manager.Manager and a reload.KeyPair do.
type Source interface {
	// Current is called for each request. It returns the same pointer until the
	// certificate changes, and nil while there is none.
	Current() *tls.Certificate
}

// RESTConfig returns a copy of base that authenticates with source's current
// certificate, whose key need not be exportable. None of base's credentials is
// used, so requests are anonymous while source has no certificate. Base's CA file
// is read again for each certificate, and after a server has failed to verify.
//
// The result also carries exec, attach and port-forward, over WebSocket and SPDY.
// Leave its Transport and TLS fields as they are, and add wrappers with its Wrap
// method. RESTConfig sends nothing and starts nothing.
func RESTConfig(source Source, base *rest.Config) (*rest.Config, error) {
	if base.Transport != nil {
		return nil, errors.New("the config has a Transport of its own; pass one that names the server and its CAs")
	}
	server, config := rest.AnonymousClientConfig(base), rest.AnonymousClientConfig(base)
	pool, err := connpool.New(func() (connpool.Target, error) {
		return connpool.Target{Config: server, Certificate: source.Current()}, nil
	}, base.Dial)
	if err != nil {
		return nil, err
	}
	config.WrapTransport, config.Impersonate = base.WrapTransport, base.Impersonate
	pool.Install(config)
	return config, nil
}
