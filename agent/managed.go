package agent

import (
	"fmt"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/types"

	"github.com/certrotor/certrotor/internal/agent/control"
	"github.com/certrotor/certrotor/jitter"
	"github.com/certrotor/certrotor/keys"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/metrics"
	"github.com/certrotor/certrotor/store"
)

// A certificate is one that a manager of this Agent keeps.
type certificate struct {
	name    string
	manager *manager.Manager
	window  jitter.Window
	// files is where the commands status and renew find it, and also its store unless it has a secret.
	files  store.Config
	secret types.NamespacedName
	// problems return faults outside the manager.
	problems []func() error
	reports  *reportFiles
}

// keep adds a certificate whose manager one of p's tasks runs.
func (a *Agent) keep(p *parts, c *certificate) {
	p.certificates = append(p.certificates, c)
	p.readiness, c.problems = append(p.readiness, c.keyErr), append(c.problems, c.keyErr)
	p.metrics = append(p.metrics, func(string) prometheus.Collector { return metrics.Certificate(c.name, c.manager.Status) })
	if c.files.Dir != a.dir {
		p.tasks = append(p.tasks, c.pollOrders)
	}
	c.reports = newReportFiles(c.files, a.homeFiles(c.files.Prefix))
	p.closers = append(p.closers, func() { c.reports.close(c.report()) }, c.awaitSignature)
}

func (c *certificate) keyErr() error {
	if err := c.manager.Status().KeyErr; err != nil {
		return fmt.Errorf("the key cannot sign: %w", err)
	}
	return nil
}

// awaitSignature lets a cancelled handshake finish with its device. An exit in the middle would leave a TPM's handle loaded.
func (c *certificate) awaitSignature() {
	if pair := c.manager.Current(); pair != nil && c.keyErr() == nil {
		_ = keys.Check(pair.PrivateKey)
	}
}

func (c *certificate) source() source {
	from := source{name: c.name, pair: c.manager, keys: c.files.Keys}
	if c.files.Dir != "" {
		from.marker = control.DeliveredPath(c.files)
	}
	if c.secret.Name == "" {
		from.certFile, from.keyFile = c.files.CurrentPath(), c.files.CurrentPath()
	}
	return from
}
