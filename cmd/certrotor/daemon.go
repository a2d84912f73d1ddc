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

	agent       *agent.Agent
	stopMonitor func()
	gcPercent   int
	// reloadErr is set while the file is not the configuration in force.
	reloadErr latest.Value[error]
}

func (d *daemon) run(ctx context.Context, config agent.Config) (err error) {
	if d.once {
		var release func()
		ctx, release = withTimeLimit(ctx, d.timeout)
		defer release()
	}
	config.Logger = d.log
	d.chooseGCPercent(config)
	if d.agent, err = d.open(ctx, config); err != nil {
		return err
	}
	defer d.agent.Close()
	monitor, err := d.listen(d.metrics)
	if err != nil {
		return err
	}
	if d.once {
		defer background(ctx, d.log, monitor)()
		return d.agent.Once(ctx)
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

// open holds --once to its time limit even if a file is huge or its disk hangs. The process then exits.
func (d *daemon) open(ctx context.Context, config agent.Config) (*agent.Agent, error) {
	if !d.once {
		return agent.New(config)
	}
	var opened *agent.Agent
	ended := make(chan error, 1)
	go func() {
		var err error
		opened, err = agent.New(config)
		ended <- err
	}()
	select {
	case err := <-ended:
		return opened, err
	case <-ctx.Done():
		return nil, fmt.Errorf("%w: still reading the files", context.Cause(ctx))
	}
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
