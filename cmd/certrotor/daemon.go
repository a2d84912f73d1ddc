package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"time"

	systemd "github.com/coreos/go-systemd/v22/daemon"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/spf13/pflag"

	"github.com/certrotor/certrotor/agent"
	"github.com/certrotor/certrotor/health"
	"github.com/certrotor/certrotor/internal/agent/httpserver"
	"github.com/certrotor/certrotor/internal/latest"
)

// daemonFlags say how the process of agent or request runs.
type daemonFlags struct {
	metrics monitorFlags
	once    bool
	timeout time.Duration
}

func (f *daemonFlags) register(flags *pflag.FlagSet) {
	f.metrics.register(flags)
	flags.BoolVar(&f.once, "once", false, "exit as soon as the certificates are valid and delivered")
	durationVar(flags, &f.timeout, "timeout", 5*time.Minute, "how long --once may take; 0 for no limit")
}

func (f *daemonFlags) validate() error {
	if f.once && f.timeout < 0 {
		return errors.New("--timeout is negative; use 0 for no limit")
	}
	return nil
}

// A daemon is the process around an agent: its metrics port, its signals and systemd.
type daemon struct {
	daemonFlags
	log *slog.Logger
	// reload, if set, reads the configuration again at each of hangups.
	reload  func(apply func(agent.Config, daemonFlags) error) error
	hangups <-chan os.Signal

	agent         *agent.Agent
	stopMonitor   func()
	configHealthy prometheus.Gauge
}

func (d *daemon) run(ctx context.Context, config agent.Config) (err error) {
	if d.once {
		var release func()
		ctx, release = withTimeLimit(ctx, d.timeout)
		defer release()
	}
	config.Logger = d.log
	if d.agent, err = agent.New(config); err != nil {
		return err
	}
	defer d.agent.Close()
	d.configHealthy = newConfigHealthy()
	monitor, err := d.listen(d.metrics)
	if err != nil {
		return err
	}
	if d.once {
		defer background(ctx, d.log, monitor)()
		return d.agent.Once(ctx)
	}
	return runTasks(ctx, d.agent.Run, d.notifySystemd, func(ctx context.Context) error {
		d.followHangups(ctx, monitor)
		return nil
	})
}

func (d *daemon) listen(port monitorFlags) (task, error) {
	collectors := []prometheus.Collector{d.agent.Metrics()}
	if d.reload != nil {
		collectors = append(collectors, d.configHealthy)
	}
	return port.listen(d.log, d.agent.Ready, collectors...)
}

// withTimeLimit gives each way to end a cause that can start a message. Zero is no limit.
func withTimeLimit(parent context.Context, limit time.Duration) (ctx context.Context, release func()) {
	ctx, stop := context.WithCancelCause(context.WithoutCancel(parent))
	context.AfterFunc(parent, func() { stop(errors.New("stopped early")) })
	if limit > 0 {
		time.AfterFunc(limit, func() { stop(fmt.Errorf("gave up after %v", limit)) })
	}
	return ctx, func() { stop(nil) }
}

// followHangups applies the configuration file at each SIGHUP. It also runs the metrics port, which the file may move.
func (d *daemon) followHangups(ctx context.Context, monitor task) {
	d.stopMonitor = background(ctx, d.log, monitor)
	defer func() { d.stopMonitor() }()
	for {
		select {
		case <-ctx.Done():
			return
		case <-d.hangups:
		}
		err := d.reload(func(config agent.Config, flags daemonFlags) error { return d.apply(ctx, config, flags.metrics) })
		if err != nil {
			d.configHealthy.Set(0)
			d.log.Error("cannot apply the configuration; the running one stays in force", "error", err)
		} else {
			d.configHealthy.Set(1)
			d.log.Info("applied the configuration")
		}
	}
}

func (d *daemon) apply(ctx context.Context, config agent.Config, port monitorFlags) error {
	if port == d.metrics {
		return d.agent.Update(config)
	}
	monitor, err := d.listen(port)
	if err != nil {
		return err
	}
	stop := background(ctx, d.log, monitor)
	if err := d.agent.Update(config); err != nil {
		stop()
		return err
	}
	d.stopMonitor()
	d.metrics, d.stopMonitor = port, stop
	return nil
}

// notifySystemd tells a Type=notify unit when the agent is ready, and any unit what is wrong.
func (d *daemon) notifySystemd(ctx context.Context) error {
	if os.Getenv("NOTIFY_SOCKET") == "" {
		return nil
	}
	notify := func(state string) {
		if _, err := systemd.SdNotify(false, state); err != nil {
			d.log.Warn("cannot notify systemd", "error", err)
		}
	}
	defer notify(systemd.SdNotifyStopping)
	var last string
	for range latest.Changes(ctx, d.agent.StatusChanged) {
		conditions := d.agent.Conditions()
		state := "STATUS=the certificates are valid"
		if err := cmp.Or(conditions.Err(health.Readiness), conditions.Err(health.Attention)); err != nil {
			state = fmt.Sprintf("STATUS=%.1000s", oneLine(err.Error()))
		}
		if len(conditions.Unmet(health.Readiness)) == 0 {
			state = systemd.SdNotifyReady + "\n" + state
		}
		if state != last {
			notify(state)
			last = state
		}

	}
	return nil
}

func newConfigHealthy() prometheus.Gauge {
	gauge := prometheus.NewGauge(prometheus.GaugeOpts{Name: "certrotor_agent_config_healthy", Help: "0 after SIGHUP has refused the configuration file."})
	gauge.Set(1)
	return gauge
}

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
