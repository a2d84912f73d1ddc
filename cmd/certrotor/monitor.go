package main

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/spf13/pflag"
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
	mux.HandleFunc("GET /healthz", answerOK)
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, r *http.Request) {
		if err := ready(); err != nil {
			http.Error(w, oneLine(err.Error()), http.StatusServiceUnavailable)
			return
		}
		answerOK(w, r)
	})
	return serveHTTP(log, listener, mux), nil
}

func answerOK(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "ok\n") }
