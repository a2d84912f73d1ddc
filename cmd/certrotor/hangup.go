package main

import (
	"context"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/certrotor/certrotor/agent"
)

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
			d.reloadErr.Store(&err)
			d.log.Error("cannot apply the configuration; the running one stays in force", "error", err)
		} else {
			d.reloadErr.Store(nil)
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

func (d *daemon) reloadHealth() prometheus.Collector {
	options := prometheus.GaugeOpts{Name: "certrotor_agent_config_healthy", Help: "0 after SIGHUP has refused the configuration file."}
	return prometheus.NewGaugeFunc(options, func() float64 {
		if d.reloadErr.Load() != nil {
			return 0
		}
		return 1
	})
}
