package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/certrotor/certrotor/metrics"
	"github.com/certrotor/certrotor/reload"
)

// A KeyPair is a serving certificate that something else writes. It needs no
// cluster, and takes the place of the Node's serving certificate.
type KeyPair struct {
	// KeyFile is CertFile if empty.
	CertFile, KeyFile string
	Output            Output
}

func (k KeyPair) entryName() string { return servingName }

func (k KeyPair) validate() error {
	if k.CertFile == "" {
		return errors.New("the key pair names no certificate file")
	}
	return k.Output.validate(nil)
}

func (k KeyPair) claims() []string { return append(k.Output.claims(), claimName(servingName)) }

func (k KeyPair) open(a *Agent, p *parts) error {
	pair, err := reload.NewKeyPair(reload.KeyPairConfig{CertFile: k.CertFile, KeyFile: k.KeyFile, Logger: a.log})
	if err != nil {
		return err
	}
	p.follow(servingName, pair.Run, pair.Status)
	return k.Output.open(a, p, source{name: servingName, pair: pair, certFile: k.CertFile, keyFile: cmp.Or(k.KeyFile, k.CertFile)})
}

// follow adds files that something else writes.
func (p *parts) follow(name string, run func(context.Context) error, status func() reload.Status) {
	p.tasks = append(p.tasks, run)
	p.metrics = append(p.metrics, func(label string) prometheus.Collector { return metrics.Reload(path.Join(label, name), status) })
	p.readiness = append(p.readiness, func() error {
		// A bad replacement is no reason to stop serving the last good content.
		if s := status(); !time.Now().Before(s.NotAfter) {
			return errors.Join(fmt.Errorf("no valid %s certificate", name), s.Err)
		}
		return nil
	})
}
