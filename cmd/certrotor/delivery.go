package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os/user"
	"runtime"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/spf13/pflag"

	"github.com/certrotor/certrotor/internal/agent/deliver"
)

// deliveryFlags hand the certificate to another program.
type deliveryFlags struct {
	dir, mode, group string
	commands         []string
	pidFile, signal  string
	timeout          time.Duration
	retries          int
}

func (f *deliveryFlags) register(flags *pflag.FlagSet) {
	flags.StringVar(&f.dir, "out-dir", "", "also write tls.crt and tls.key, which switch together, in this `folder`")
	flags.StringVar(&f.mode, "out-mode", "0600", "octal `mode` of those two files")
	flags.StringVar(&f.group, "out-group", "", "`group` of those two files, by name or number")
	flags.StringArrayVar(&f.commands, "exec", nil, "run this shell `command` after each change, with the facts in CERT_ variables; repeatable")
	flags.StringVar(&f.pidFile, "pid-file", "", "signal the process in this `file` after each change")
	flags.StringVar(&f.signal, "signal", "HUP", "`name` of the signal for --pid-file")
	flags.DurationVar(&f.timeout, "hook-timeout", 30*time.Second, "time limit for each try of --exec")
	flags.IntVar(&f.retries, "hook-retries", 5, "`number` of retries for --exec and --pid-file")
}

func (f *deliveryFlags) wanted() bool { return f.dir != "" || len(f.commands) > 0 || f.pidFile != "" }

func (f *deliveryFlags) addTo(d *daemon) error {
	config, err := f.config()
	if err != nil || !f.wanted() {
		return err
	}
	config.Source, config.Name, config.Logger = d.main.source, d.main.name, d.log.With("certificate", d.main.name)
	config.CertFile, config.KeyFile, config.Marker = d.main.certFile, d.main.keyFile, d.main.marker
	if d.delivery, err = deliver.New(config); err != nil {
		return fmt.Errorf("--out-dir: %w", err)
	}
	d.tasks, d.readiness = append(d.tasks, d.delivery.Run), append(d.readiness, d.delivery.Written)
	if d.main.marker != "" {
		d.certificates[0].Problems = append(d.certificates[0].Problems, d.delivery.Err)
	}
	d.collectors = append(d.collectors, prometheus.NewGaugeFunc(
		prometheus.GaugeOpts{Name: "certrotor_delivery_healthy", Help: "0 while --out-dir cannot be written, and after a hook has been given up."},
		func() float64 {
			if d.delivery.Err() == nil {
				return 1
			}
			return 0
		}))
	return nil
}

func (f *deliveryFlags) config() (deliver.Config, error) {
	mode, err := strconv.ParseUint(f.mode, 8, 9)
	config := deliver.Config{Dir: f.dir, Mode: fs.FileMode(mode), Timeout: f.timeout, Retries: f.retries}
	switch {
	case err != nil || mode&0o400 == 0:
		return config, fmt.Errorf("--out-mode %q is not a mode that the owner can read; write it like 0640", f.mode)
	case f.dir == "" && (f.group != "" || mode != 0o600):
		return config, errors.New("--out-mode and --out-group need --out-dir")
	case f.timeout <= 0 || f.retries < 0:
		return config, errors.New("--hook-timeout must be above zero, and --hook-retries at least zero")
	}
	if f.group != "" {
		if config.Group, err = groupID(f.group); err != nil {
			return config, fmt.Errorf("--out-group: %w", err)
		}
	}
	for i, line := range f.commands {
		config.Hooks = append(config.Hooks, deliver.Command(fmt.Sprint("exec ", i+1), line))
	}
	if f.pidFile != "" {
		hook, err := deliver.Signal(f.signal, f.pidFile)
		if err != nil {
			return config, fmt.Errorf("--pid-file: %w", err)
		}
		config.Hooks = append(config.Hooks, hook)
	}
	return config, nil
}

func groupID(name string) (*int, error) {
	if runtime.GOOS == "windows" {
		return nil, errors.New("files have no group on Windows; set the folder's ACL and pass --out-mode 0644")
	}
	if group, err := user.LookupGroup(name); err == nil {
		name = group.Gid
	}
	id, err := strconv.ParseUint(name, 10, 31)
	if err != nil {
		return nil, fmt.Errorf("there is no group %q; give its name or number", name)
	}
	return new(int(id)), nil
}
