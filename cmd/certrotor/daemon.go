package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/spf13/pflag"

	"github.com/certrotor/certrotor/agent"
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
	flags.DurationVar(&f.timeout, "timeout", 5*time.Minute, "how long --once may take; 0 for no limit")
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

	agent       *agent.Agent
	stopMonitor func()
	// reloadErr is set while the file is not the configuration in force.
	reloadErr latest.Value[error]
}

func (d *daemon) run(ctx context.Context, config agent.Config) (err error) {
	config.Logger = d.log
	if d.agent, err = agent.New(config); err != nil {
		return err
	}
	defer d.agent.Close()
	monitor, err := d.listen(d.metrics)
	if err != nil {
		return err
	}
	if d.once {
		defer background(ctx, d.log, monitor)()
		return d.runOnce(ctx)
	}
	return runTasks(ctx, d.agent.Run, d.notifySystemd, d.keepMemoryLow, func(ctx context.Context) error {
		d.followHangups(ctx, monitor)
		return nil
	})
}

func (d *daemon) listen(port monitorFlags) (task, error) {
	collectors := []prometheus.Collector{d.agent.Metrics()}
	if d.reload != nil {
		collectors = append(collectors, d.reloadHealth())
	}
	return port.listen(d.log, d.agent.Ready, collectors...)
}

func (d *daemon) runOnce(parent context.Context) error {
	ctx, stop := context.WithCancelCause(context.WithoutCancel(parent))
	defer stop(nil)
	defer context.AfterFunc(parent, func() { stop(errors.New("stopped early")) })()
	if d.timeout > 0 {
		defer time.AfterFunc(d.timeout, func() { stop(fmt.Errorf("gave up after %v", d.timeout)) }).Stop()
	}
	return d.agent.Once(ctx)
}
