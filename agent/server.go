package agent

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"

	"github.com/certrotor/certrotor/internal/agent/httpserver"
	"github.com/certrotor/certrotor/reload"
)

func (o Output) validateAddress() error {
	if _, err := httpserver.ParseAddress(o.Serve); err != nil && o.Serve != "" {
		return badAddress(err)
	}
	return nil
}

func badAddress(err error) error { return fmt.Errorf("%w; serve on a free host:port", err) }

func (o Output) openServer(a *Agent, p *parts, from source) (err error) {
	if o.Serve == "" {
		return nil
	}
	var clientCAs *reload.Pool
	if o.ClientCAFile != "" {
		if clientCAs, err = reload.NewPool(reload.PoolConfig{File: o.ClientCAFile, Logger: a.log}); err != nil {
			return err
		}
		p.follow("client-ca", clientCAs.Run, clientCAs.Status)
	}
	listener, err := net.Listen("tcp", o.Serve)
	if err != nil {
		return badAddress(err)
	}
	p.closers = append(p.closers, func() { _ = listener.Close() })
	config := reload.ServerConfig(from.pair, clientCAs)
	config.NextProtos = []string{"http/1.1"}
	mux := http.NewServeMux()
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, r *http.Request) {
		// Each request takes a handshake, so none is admitted on the strength of an old CA.
		w.Header().Set("Connection", "close")
		httpserver.OK(w, r)
	})
	p.tasks = append(p.tasks, func(ctx context.Context) error {
		return httpserver.Serve(ctx, a.log, tls.NewListener(listener, config), mux)
	})
	return nil
}
