package main

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/spf13/pflag"

	"github.com/certrotor/certrotor/internal/agent/control"
	"github.com/certrotor/certrotor/internal/agent/deliver"
	"github.com/certrotor/certrotor/metrics"
	"github.com/certrotor/certrotor/reload"
)

// daemonFlags say what agent and request do with their certificates.
type daemonFlags struct {
	serve, clientCA string
	delivery        deliveryFlags
	metrics         monitorFlags
	once            bool
	timeout         time.Duration
	// listener stands in for serve's address in the demo.
	listener net.Listener
}

func (f *daemonFlags) register(flags *pflag.FlagSet) {
	flags.StringVar(&f.serve, "serve", "", "answer /healthz over HTTPS with the certificate on this `host:port`")
	flags.StringVar(&f.clientCA, "client-ca-file", "", "make --serve require a client certificate from a CA in this `file`")
	f.delivery.register(flags)
	f.metrics.register(flags)
	flags.BoolVar(&f.once, "once", false, "exit as soon as the certificates are valid and delivered")
	flags.DurationVar(&f.timeout, "timeout", 5*time.Minute, "how long --once may take")
}

// A daemon is the parts that agent or request has put together.
type daemon struct {
	log          *slog.Logger
	certificates []control.Certificate
	// main is the certificate that is served and delivered: the first one added.
	main *mainCertificate

	tasks      []task
	collectors []prometheus.Collector
	readiness  []func() error
	// confirmed and stored, if set, are further conditions for --once.
	confirmed, stored func() error
	delivery          *deliver.Delivery
}

type mainCertificate struct {
	source interface {
		deliver.Source
		reload.ServerSource
	}
	name, certFile, keyFile, marker string
}

// keep adds a certificate whose manager one of the tasks runs.
func (d *daemon) keep(name string, c control.Certificate) {
	d.certificates = append(d.certificates, c)
	d.collectors = append(d.collectors, metrics.Certificate(name, c.Manager.Status))
	if current := c.Files.CurrentPath(); d.main == nil {
		d.main = &mainCertificate{c.Manager, name, current, current, control.DeliveredPath(c.Files)}
	}
}

func (d *daemon) followPair(certFile, keyFile string) error {
	pair, err := reload.NewKeyPair(reload.KeyPairConfig{CertFile: certFile, KeyFile: keyFile, Logger: d.log})
	if err != nil {
		return err
	}
	d.main = &mainCertificate{source: pair, name: "serving", certFile: certFile, keyFile: keyFile}
	d.follow("serving", pair.Run, pair.Status)
	return nil
}

func (d *daemon) follow(name string, run task, status func() reload.Status) {
	d.tasks, d.collectors = append(d.tasks, run), append(d.collectors, metrics.Reload(name, status))
	d.readiness = append(d.readiness, func() error {
		// A bad replacement is no reason to stop serving the last good content.
		if s := status(); !time.Now().Before(s.NotAfter) {
			return errors.Join(fmt.Errorf("no valid %s certificate", name), s.Err)
		}
		return nil
	})
}

func (d *daemon) ready() error {
	for _, check := range d.readiness {
		if err := check(); err != nil {
			return err
		}
	}
	return nil
}

func (d *daemon) run(ctx context.Context, f daemonFlags) error {
	if f.once && f.timeout <= 0 {
		return errors.New("--timeout must be above zero")
	}
	if err := f.delivery.addTo(d); err != nil {
		return err
	}
	if err := d.addServer(f); err != nil {
		return err
	}
	monitor, err := f.metrics.listen(d.log, d.ready, d.collectors...)
	if err != nil {
		return err
	}
	d.tasks = append(d.tasks, monitor)
	if len(d.certificates) > 0 {
		d.tasks = append(d.tasks, func(ctx context.Context) error { control.Serve(ctx, d.certificates); return nil })
	}
	if f.once {
		return d.runOnce(ctx, f.timeout)
	}
	return runTasks(ctx, append(d.tasks, d.notifySystemd, d.keepMemoryLow)...)
}

func (d *daemon) addServer(f daemonFlags) (err error) {
	if f.serve == "" && f.listener == nil {
		if f.clientCA != "" {
			return errors.New("--client-ca-file needs --serve")
		}
		return nil
	}
	var clientCAs *reload.Pool
	if f.clientCA != "" {
		if clientCAs, err = reload.NewPool(reload.PoolConfig{File: f.clientCA, Logger: d.log}); err != nil {
			return err
		}
		d.follow("client-ca", clientCAs.Run, clientCAs.Status)
	}
	if f.listener == nil {
		if f.listener, err = net.Listen("tcp", f.serve); err != nil {
			return fmt.Errorf("%w; give --serve a free host:port", err)
		}
	}
	mux := http.NewServeMux()
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, r *http.Request) {
		// Each request takes a handshake, so none is admitted on the strength of an old CA.
		w.Header().Set("Connection", "close")
		answerOK(w, r)
	})
	d.tasks = append(d.tasks, serveHTTP(d.log, tls.NewListener(f.listener, reload.ServerConfig(d.main.source, clientCAs)), mux))
	return nil
}
