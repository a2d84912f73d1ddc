package main

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/spf13/pflag"

	"github.com/certrotor/certrotor/internal/agent/httpserver"
)

// monitorFlags give a long-running command its plain HTTP port.
type monitorFlags struct {
	addr string
}

func (f *monitorFlags) register(flags *pflag.FlagSet) {
	flags.StringVar(&f.addr, "metrics-addr", "", "serve /healthz, /readyz and /metrics over plain HTTP on this `host:port` (default: off)")
}

// listen opens the port, if there is one, and returns the task that serves it.
// ready returns why the command is not ready, or nil.
func (f *monitorFlags) listen(log *slog.Logger, ready func() error, own ...prometheus.Collector) (task, error) {
	if f.addr == "" {
		return func(context.Context) error { return nil }, nil
	}
	listener, err := net.Listen("tcp", f.addr)
	if err != nil {
		return nil, fmt.Errorf("%w; give --metrics-addr a free host:port", err)
	}
	registry := prometheus.NewRegistry()
	registry.MustRegister(append(own, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))...)
	mux := http.NewServeMux()
	mux.HandleFunc("GET /healthz", httpserver.OK)
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: 4}))
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, r *http.Request) {
		if err := ready(); err != nil {
			http.Error(w, oneLine(err.Error()), http.StatusServiceUnavailable)
			return
		}
		httpserver.OK(w, r)
	})
	return func(ctx context.Context) error { return httpserver.Serve(ctx, log, listener, mux) }, nil
}
