package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/certrotor/certrotor/health"
	"github.com/certrotor/certrotor/metrics"
	"github.com/certrotor/certrotor/reload"
)

// A KeyPair is a serving certificate that something else writes. It needs no
// cluster, and takes the place of the Node's serving certificate.
type KeyPair struct {
	// KeyFile is CertFile if empty.
	CertFile, KeyFile string
	Output            Output

	credentials Credentials
}

func (k KeyPair) withDefaults(config Config) KeyPair {
	if len(k.Output.CAs) > 0 {
		k.credentials = config.defaultCredentials()
	}
	return k
}

func (k KeyPair) entryName() string { return servingName }

func (k KeyPair) validate() error {
	if k.CertFile == "" {
		return errors.New("the key pair names no certificate file")
	}
	if len(k.Output.CAs) > 0 && k.Output.Dir == "" {
		return errCAsGoNowhere
	}
	return k.Output.validate(nil)
}

func (k KeyPair) claims(claimPath func(string) string) []string {
	return append(k.Output.claims(claimPath), claimName(servingName))
}

func (k KeyPair) open(in *instance) error {
	pair, err := reload.NewKeyPair(reload.KeyPairConfig{CertFile: k.CertFile, KeyFile: k.KeyFile, Logger: in.agent.log})
	if err != nil {
		return err
	}
	in.follow(servingName, pair)
	from := source{name: servingName, pair: pair, certFile: k.CertFile, keyFile: cmp.Or(k.KeyFile, k.CertFile)}
	if from.cas, err = k.Output.followCAs(in, servingName, k.credentials); err != nil {
		return err
	}
	return k.Output.open(in, from)
}

// A followedFile is a reload.KeyPair or a reload.Pool.
type followedFile interface {
	Run(context.Context) error
	Status() reload.Status
	StatusChanged() <-chan struct{}
}

// follow adds files that something else writes.
func (in *instance) follow(name string, file followedFile) {
	in.add(&part{run: file.Run, collector: func(label string) prometheus.Collector { return metrics.Reload(path.Join(label, name), file.Status) }})
	in.add(in.watched(func() health.Conditions {
		s := file.Status()
		var expired error
		if !time.Now().Before(s.NotAfter) {
			expired = errors.Join(fmt.Errorf("no valid %s certificate", name), s.Err)
		}
		// A bad replacement is no reason to stop serving the last good content.
		return health.Conditions{health.Check(health.Valid, health.Readiness, "Expired", expired), health.Check(health.SourcesRead, health.Attention, "BadFile", s.Err)}
	}, file.StatusChanged))
}
