package agent

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/client-go/rest"

	"github.com/certrotor/certrotor/health"
	"github.com/certrotor/certrotor/internal/disk"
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
	return cmp.Or(disk.CheckPrefix(t.Name), validateTrust(t.Config))
}

func validateTrust(config trust.Config) error {
	// The node that gives the credentials may not exist yet.
	config.Cluster = func() (*rest.Config, error) { return new(rest.Config), nil }
	config.Logger = slog.New(slog.DiscardHandler)
	_, err := trust.New(config)
	return err
}

func (t Trust) claims(claimPath func(string) string) []string {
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

func (t Trust) open(in *instance) error {
	a := in.agent
	t.Logger = cmp.Or(t.Logger, a.log.With("entry", t.Name))
	if t.Cluster == nil {
		t.Cluster = func() (*rest.Config, error) { return a.restConfig(t.Credentials) }
	}
	syncer, err := trust.New(t.Config)
	if err != nil {
		return err
	}
	in.add(&part{run: syncer.Run, collector: func(string) prometheus.Collector { return labelled(t.Name, metrics.Trust(syncer.Status)) }})
	in.add(in.watched(func() health.Conditions {
		status := syncer.Status()
		return health.Conditions{
			health.Await(health.Valid, health.Readiness, "NoBundle", syncer.Ready()),
			endpointCondition(health.SourcesRead, status.Sources), endpointCondition(health.Delivered, status.Targets),
		}
	}, syncer.StatusChanged))
	return nil
}

// endpointCondition is passing unless a file of this host is at fault.
func endpointCondition(kind string, endpoints []trust.EndpointStatus) health.Condition {
	var faults error
	var isLocal bool
	for _, endpoint := range endpoints {
		if endpoint.Err != nil {
			faults = errors.Join(faults, fmt.Errorf("%s: %w", endpoint.Name, endpoint.Err))
			isLocal = isLocal || endpoint.Failures > 0 && strings.HasPrefix(endpoint.Name, "file:")
		}
	}
	if isLocal {
		return health.Check(kind, health.Completion, "FileFailed", faults)
	}
	return health.Await(kind, health.Completion, "NotSynced", faults)
}
