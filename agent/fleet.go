package agent

import (
	"log/slog"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/client-go/rest"

	"github.com/certrotor/certrotor/internal/fleet"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/metrics"
	"github.com/certrotor/certrotor/node"
	"github.com/certrotor/certrotor/trust"
)

// caFromName labels the logs and metrics of [Node.CAFrom].
const caFromName = "ca-from"

func (n Node) validateFleet() error {
	if len(n.CAFrom) == 0 {
		return nil
	}
	noCluster := func() (*rest.Config, error) { return new(rest.Config), nil }
	_, err := trust.New(trust.Config{Sources: n.CAFrom, Cluster: noCluster, Logger: slog.New(slog.DiscardHandler)})
	return err
}

// openFleet lets the node follow the cluster's CAs, report, and take the orders of certrotor fleet renew.
func (n Node) openFleet(a *Agent, p *parts, host *node.Node) error {
	config := fleet.MemberConfig{Node: host, Dir: n.Dir, Report: n.Report, Others: a.managers, OthersChanged: a.StatusChanged, Logger: n.Logger}
	if len(n.CAFrom) > 0 {
		asNode := func() (*rest.Config, error) { return a.restConfig(defaultCredentials{&n}) }
		syncer, err := trust.New(trust.Config{Sources: n.CAFrom, Cluster: asNode, Logger: n.Logger.With("entry", caFromName)})
		if err != nil {
			return err
		}
		config.CAs, config.OnCAs, p.tasks = syncer, a.setCAs, append(p.tasks, syncer.Run)
		p.metrics = append(p.metrics, func(string) prometheus.Collector { return labelled(caFromName, metrics.Trust(syncer.Status)) })
	}
	member := fleet.NewMember(config)
	p.tasks, p.preferred = append(p.tasks, member.Run), append(p.preferred, member.Unfinished)
	for _, c := range p.certificates {
		c.problems = append(c.problems, member.CAErr)
	}
	return nil
}

// setCAs lets every certificate complete its chain from the bundle that the node follows.
func (a *Agent) setCAs(bundle []byte) {
	contents, _ := pemfile.ParseBundle(bundle)
	a.cas.Store(&contents.Certificates)
	for c := range a.certificates() {
		c.manager.SetCAs(contents.Certificates)
	}
}

func (a *Agent) managers() map[string]*manager.Manager {
	all := map[string]*manager.Manager{}
	for c := range a.certificates() {
		all[c.name] = c.manager
	}
	return all
}
