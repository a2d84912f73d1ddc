package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/client-go/rest"

	"github.com/certrotor/certrotor/internal/agent/control"
	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/metrics"
	"github.com/certrotor/certrotor/trust"
)

// A Trust carries a CA bundle from sources to targets.
type Trust struct {
	// Name labels its status, logs and metrics. The first is trust-1 by default, and so on.
	Name string
	// Logger defaults to the Agent's, and Cluster to Credentials.
	trust.Config
	Credentials Credentials
}

func (t Trust) withDefaults(config Config, index int) Trust {
	t.Name, t.Credentials = cmp.Or(t.Name, fmt.Sprint("trust-", index+1)), cmp.Or(t.Credentials, config.defaultCredentials())
	return t
}

func (t Trust) entryName() string { return t.Name }

func (t Trust) validate() error {
	if len(t.Sources) == 0 || len(t.Targets) == 0 {
		return errors.New("a CA bundle needs at least one source and one target")
	}
	// The node that gives the credentials may not exist yet.
	t.Cluster = func() (*rest.Config, error) { return new(rest.Config), nil }
	t.Logger = slog.New(slog.DiscardHandler)
	_, err := trust.New(t.Config)
	return cmp.Or(disk.CheckPrefix(t.Name), err)
}

func (t Trust) claims() []string {
	claims := []string{claimName(t.Name)}
	for _, target := range t.Targets {
		if path, isFile := strings.CutPrefix(string(target), "file:"); isFile {
			claims = append(claims, claimPath(path))
		} else {
			claims = append(claims, string(target))
		}
	}
	return claims
}

func (t Trust) open(a *Agent, p *parts) error {
	t.Logger = cmp.Or(t.Logger, a.log.With("entry", t.Name))
	if t.Cluster == nil {
		t.Cluster = func() (*rest.Config, error) { return a.restConfig(t.Credentials) }
	}
	syncer, err := trust.New(t.Config)
	if err != nil {
		return err
	}
	faults := func() error { return endpointFaults(syncer.Status()) }
	p.readiness, p.required = append(p.readiness, syncer.Ready), append(p.required, faults)
	p.metrics = append(p.metrics, func(string) prometheus.Collector { return labelled(t.Name, metrics.Trust(syncer.Status)) })
	p.tasks = append(p.tasks, syncer.Run, func(ctx context.Context) error {
		reporter := control.NewReporter(a.homeFiles(t.Name))
		defer reporter.Close()
		for ctx.Err() == nil {
			report := control.Report{Kind: control.Bundle, Summary: fmt.Sprint("CAs in the bundle: ", syncer.Status().CAs), Ready: syncer.Ready() == nil}
			if err := cmp.Or(faults(), syncer.Ready()); err != nil {
				report.Problem = err.Error()
			}
			reporter.Write(report)
			wallclock.Sleep(ctx, time.Second)
		}
		return nil
	})
	return nil
}

func endpointFaults(status trust.Status) (faults error) {
	for _, endpoint := range append(status.Sources, status.Targets...) {
		if endpoint.Err != nil {
			faults = errors.Join(faults, fmt.Errorf("%s: %w", endpoint.Name, endpoint.Err))
		}
	}
	return faults
}
