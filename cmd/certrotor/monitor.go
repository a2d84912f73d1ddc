package main

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/common/expfmt"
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
	mux.Handle("GET /metrics", fewAtATime(scrape(registry)))
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, r *http.Request) {
		if err := ready(); err != nil {
			http.Error(w, oneLine(err.Error()), http.StatusServiceUnavailable)
			return
		}
		httpserver.OK(w, r)
	})
	return func(ctx context.Context) error { return httpserver.Serve(ctx, log, listener, mux) }, nil
}

// scrape answers in the text format alone. Package promhttp would add 400 KB to the binary.
func scrape(metrics prometheus.Gatherer) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		families, err := metrics.Gather()
		if err != nil {
			http.Error(w, oneLine(err.Error()), http.StatusInternalServerError)
			return
		}
		w.Header().Set("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
		for _, family := range families {
			_, _ = expfmt.MetricFamilyToText(w, family)
		}
	})
}

// fewAtATime bounds the memory of scrapes, each of which gathers every metric.
func fewAtATime(next http.Handler) http.Handler {
	turns := make(chan struct{}, 4)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		select {
		case turns <- struct{}{}:
			defer func() { <-turns }()
			next.ServeHTTP(w, r)
		case <-r.Context().Done():
		}
	})
}
