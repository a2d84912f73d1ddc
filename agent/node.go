package agent

import (
	"cmp"
	"errors"
	"os"
	"path/filepath"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/metrics"
	"github.com/certrotor/certrotor/node"
	"github.com/certrotor/certrotor/store"
	"github.com/certrotor/certrotor/trust"
)

const clientName, servingName = "client", "serving"

// A Node is a kubelet's identity: a client certificate and a serving certificate.
type Node struct {
	// Dir and Logger default to the Agent's, and Kubeconfig to the file kubeconfig in Dir.
	// With NoClient and no such file, the node uses the pod's service account.
	node.Config
	// CAFrom, if set, names the sources from which the node follows the cluster's CAs.
	CAFrom []trust.Source
	// Report keeps a summary of the certificates on the Node object.
	Report bool
	// Output takes the serving certificate, or the client certificate if there is no other.
	Output Output
}

func (n Node) withDefaults(c Config) Node {
	n.Dir = cmp.Or(n.Dir, c.Dir)
	inDir := filepath.Join(n.Dir, "kubeconfig")
	if _, err := os.Stat(inDir); !n.NoClient || !os.IsNotExist(err) {
		n.Kubeconfig = cmp.Or(n.Kubeconfig, inDir)
	}
	n.FollowCAs = n.FollowCAs || len(n.CAFrom) > 0
	return n
}

func (n Node) entryName() string { return "node" }

func (n Node) files(prefix string) store.Config {
	return store.Config{Dir: n.Dir, Prefix: prefix, Keys: n.Keys}
}

func (n Node) stores() (all []store.Config) {
	if !n.NoClient {
		all = append(all, n.files(node.ClientPrefix))
	}
	if !n.NoServing {
		all = append(all, n.files(node.ServingPrefix))
	}
	return all
}

func (n Node) validate() error {
	if n.NoServing && n.Output.Serve != "" {
		return errors.New("there is no serving certificate to serve")
	}
	return cmp.Or(n.Output.validate(n.Keys), n.validateFleet(), n.Validate())
}

func (n Node) claims() []string {
	claims := append(n.Output.claims(), claimName(n.entryName()), claimPath(n.Kubeconfig))
	if len(n.CAFrom) > 0 {
		claims = append(claims, claimName(caFromName))
	}
	if !n.NoClient {
		claims = append(claims, claimName(clientName), claimName(node.ClientPrefix), claimPath(n.files(node.ClientPrefix).CurrentPath()))
	}
	if !n.NoServing {
		claims = append(claims, claimName(servingName), claimName(node.ServingPrefix), claimPath(n.files(node.ServingPrefix).CurrentPath()))
	}
	return claims
}

func (n Node) open(a *Agent, p *parts) error {
	n.Logger = cmp.Or(n.Logger, a.log)
	if err := yieldToKubelet(p, n.Logger, n.stores()...); err != nil {
		return err
	}
	host, err := node.New(n.Config)
	if err != nil {
		return err
	}
	a.node.Store(host)
	watchErr, kubeconfigErr := func() error { return host.Status().WatchErr }, func() error { return host.Status().KubeconfigErr }
	p.tasks, p.closers = append(p.tasks, host.Run), append(p.closers, func() { host.Close(); a.node.CompareAndSwap(host, nil) })
	p.readiness, p.preferred, p.final = append(p.readiness, host.Ready), append(p.preferred, watchErr), append(p.final, kubeconfigErr)
	p.metrics = append(p.metrics, func(string) prometheus.Collector { return metrics.Node(host.Status) })
	keep := func(name, prefix string, m *manager.Manager) {
		if m != nil {
			a.keep(p, &certificate{name: name, manager: m, files: n.files(prefix), window: n.Window, problems: []func() error{watchErr, kubeconfigErr}})
		}
	}
	keep(servingName, node.ServingPrefix, host.Serving())
	keep(clientName, node.ClientPrefix, host.Client())
	if err := n.openFleet(a, p, host); err != nil {
		return err
	}
	return n.Output.open(a, p, p.certificates[0].source())
}
