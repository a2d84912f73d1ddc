package agent

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/client-go/rest"

	"github.com/certrotor/certrotor/health"
	"github.com/certrotor/certrotor/internal/cluster/fleet"
	"github.com/certrotor/certrotor/internal/cluster/kubeadm"
	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/kubelet"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/names"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/metrics"
	"github.com/certrotor/certrotor/node"
	"github.com/certrotor/certrotor/store"
	"github.com/certrotor/certrotor/trust"
)

const (
	clientName, servingName = "client", "serving"
	// caFromName labels the logs and metrics of [Node.CAFrom].
	caFromName = "ca-from"
)

// A Node is a kubelet's identity: a client certificate and a serving certificate.
type Node struct {
	// Dir and Logger default to the Agent's, and Kubeconfig to the file kubeconfig in Dir.
	// With NoClient and no such file, the node uses the pod's service account.
	node.Config
	// CAFrom, if set, names the sources from which the node follows the cluster's CAs.
	CAFrom []trust.Source
	// Report keeps a summary of the certificates on the Node object.
	Report bool
	// Kubeadm is the path of that program, on a host that the command adopt has prepared. The node is then the
	// kubelet's: it has the kubelet's files, follows the cluster's CAs, reports, and renews kubeadm's certificates.
	Kubeadm string
	// Output takes the serving certificate, or the client certificate if there is no other.
	Output Output
}

func (n Node) withDefaults(c Config) Node {
	if n.Kubeadm != "" {
		n.Dir, n.Kubeconfig, n.Report = kubeadm.KubeletCertDir, kubeadm.KubeletKubeconfig, true
		if !slices.Contains(n.CAFrom, kubeadm.CASource) {
			n.CAFrom = append([]trust.Source{kubeadm.CASource}, n.CAFrom...)
		}
	}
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
	if len(n.Output.CAs) > 0 && n.Output.Dir == "" {
		return errCAsGoNowhere
	}
	if n.Kubeadm != "" && (n.NoClient || n.NoServing || n.Keys != nil) {
		return errors.New("the kubelet of an adopted host needs both certificates, with their keys in files")
	}
	var sourcesErr error
	if len(n.CAFrom) > 0 {
		sourcesErr = validateTrust(trust.Config{Sources: n.CAFrom})
	}
	return cmp.Or(n.Output.validate(n.Keys), sourcesErr, n.Validate())
}

func (n Node) claims(claimPath func(string) string) []string {
	claims := append(n.Output.claims(claimPath), claimName(n.entryName()), claimPath(n.Kubeconfig))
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

func (n Node) open(in *instance) error {
	a := in.agent
	n.Logger = cmp.Or(n.Logger, a.log)
	if err := in.yieldToKubelet(n.Logger, n.stores()...); err != nil {
		return err
	}
	machine := kubeadm.Host{Dir: kubeadm.Dir, Kubeadm: n.Kubeadm, Log: n.Logger}
	if n.Kubeadm != "" {
		n.Rescue = machine.LocalSigner()
	}
	host, err := node.New(n.Config)
	if err != nil {
		return err
	}
	a.node.Store(host)
	in.add(&part{
		run: host.Run, changed: host.StatusChanged, conditions: func() health.Conditions { return in.nodeConditions(host) },
		collector: func(string) prometheus.Collector { return metrics.Node(host.Status) },
		close:     func() { host.Close(); a.node.CompareAndSwap(host, nil) },
	})
	in.add(&part{run: func(ctx context.Context) error {
		var followed []byte
		defer func() {
			if followed != nil {
				a.setBundle(caFromName, nil, nil)
			}
		}()
		for range latest.Changes(ctx, host.StatusChanged) {
			// Only a bundle that the node has adopted may have a certificate replaced.
			if cas := host.CAs(); len(n.CAFrom) > 0 && !bytes.Equal(cas, followed) {
				followed = cas
				a.setBundle(caFromName, nil, cas)
			}
			trusted, _ := pemfile.ParseBundle(host.CAs())
			a.trustedCAs.Store(&trusted.Certificates)
			in.noteChange()
		}
		return nil
	}})
	if m := host.Client(); m != nil {
		in.keep(&certificate{name: clientName, manager: m, files: n.files(node.ClientPrefix), window: n.Window})
	}
	if m := host.Serving(); m != nil {
		in.keep(&certificate{name: servingName, manager: m, files: n.files(node.ServingPrefix), window: n.Window})
	}
	var adopted func() *fleet.Certificate
	if n.Kubeadm != "" {
		keeper := &kubeadm.Keeper{Host: machine, Node: host, Window: n.Window}
		adopted = keeper.FirstDue
		in.add(&part{run: keeper.Run, changed: keeper.Changed, conditions: keeper.Conditions, collector: func(string) prometheus.Collector { return kubeadmExpiries(keeper) }})
	}
	if err := n.joinFleet(in, host, adopted); err != nil {
		return err
	}
	from := in.certificates[len(in.certificates)-1].source()
	if from.cas, err = n.Output.followCAs(in, from.name, defaultCredentials{&n}); err != nil {
		return err
	}
	return n.Output.open(in, from)
}

func kubeadmExpiries(keeper *kubeadm.Keeper) prometheus.Collector {
	gauges := prometheus.NewGaugeVec(prometheus.GaugeOpts{
		Name: "certrotor_kubeadm_expiry_timestamp_seconds", Help: "When each of the control plane's certificates and CAs on this host ends.",
	}, []string{"file"})
	for file, end := range keeper.Expiries() {
		gauges.WithLabelValues(file).Set(float64(end.Unix()))
	}
	return gauges
}

func (in *instance) nodeConditions(host *node.Node) health.Conditions {
	s := host.Status()
	kubeconfig := health.Check(health.KubeconfigWritten, health.Completion, "WriteFailed", s.KubeconfigErr)
	kubeconfig.Final = s.KubeconfigErr != nil
	all := health.Conditions{kubeconfig, health.Await(health.NodeFollowed, health.Freshness, "NotWatching", s.WatchErr)}
	// A certificate that is missing says so itself. One that is there may still be another node's.
	if !slices.ContainsFunc(in.certificates, func(c *certificate) bool { return c.manager.Current() == nil }) {
		all = append(all, health.Await(health.Valid, health.Readiness, "AnotherNode", host.Ready()))
	}
	return all
}

// joinFleet lets the node follow the cluster's CAs, report, and answer certrotor fleet renew.
func (n Node) joinFleet(in *instance, host *node.Node, adopted func() *fleet.Certificate) error {
	a := in.agent
	var own *part
	config := fleet.MemberConfig{
		Node: host, Dir: n.Dir, Report: n.Report, Adopted: adopted, Logger: n.Logger, Others: a.managers, OthersChanged: a.StatusChanged,
		Conditions: func() health.Conditions { return a.conditions(own) },
	}
	if len(n.CAFrom) > 0 {
		asNode := func() (*rest.Config, error) { return a.restConfig(defaultCredentials{&n}) }
		syncer, err := trust.New(trust.Config{Sources: n.CAFrom, Cluster: asNode, Logger: n.Logger.With("entry", caFromName)})
		if err != nil {
			return err
		}
		config.CAs, config.OnCAs = syncer, a.followCAs
		in.add(&part{run: syncer.Run, collector: func(string) prometheus.Collector { return metrics.NamedTrust(caFromName, syncer.Status) }})
	}
	member := fleet.NewMember(config)
	own = in.watched(func() health.Conditions {
		if err := member.LastingCAErr(); err != nil {
			return health.Conditions{health.Check(health.FleetSynced, health.Completion, "CAsNotFollowed", err)}
		}
		return health.Conditions{health.Await(health.FleetSynced, health.Freshness, "Syncing", member.Unfinished())}
	}, member.Changed)
	in.add(own)
	in.add(&part{run: member.Run})
	return nil
}

// reportFailure keeps the node's last report from passing for a current one.
func (n Node) reportFailure(ctx context.Context, failure error) error {
	config, err := Kubeconfig{Path: n.Kubeconfig}.RESTConfig()
	if err != nil {
		return err
	}
	config.Dial = n.Dial
	conn, err := kube.Connect(config)
	if err != nil {
		return err
	}
	defer conn.CloseIdle()
	host, _ := os.Hostname()
	return fleet.ReportFailure(ctx, conn, names.Node(cmp.Or(n.Name, host)), failure)
}

// followCAs lets every certificate complete its chain from the bundle that the node follows.
func (a *Agent) followCAs(bundle []byte) {

	contents, _ := pemfile.ParseBundle(bundle)
	a.followedCAs.Store(&contents.Certificates)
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

const kubeletPoll = 10 * time.Second

var errSecondWriter = errors.New("the two would overwrite each other")

// yieldToKubelet keeps an entry from opening, and stops it, while a kubelet rotates one of its stores.
func (in *instance) yieldToKubelet(log *slog.Logger, stores ...store.Config) error {
	stores = slices.DeleteFunc(stores, func(files store.Config) bool {
		return files.Prefix != node.ClientPrefix && files.Prefix != node.ServingPrefix
	})
	if len(stores) == 0 {
		return nil
	}
	var condition atomic.Pointer[health.Condition]
	check := func() (refusal error) {
		var doubt error
		k := kubelet.Using(stores[0].Dir)
		for _, files := range stores {
			// Settings alone may be those of a kubelet that no longer runs, and a certificate of ours bears that out.
			if err := secondWriter(k, files); err != nil && k.PID == 0 && writerOf(files) == thisProgram {
				doubt = errors.Join(doubt, err)
			} else {
				refusal = errors.Join(refusal, err)
			}
		}
		now := health.Check(health.SoleWriter, health.Attention, "KubeletMayRotate", doubt)
		if before := condition.Swap(&now); before == nil || *before != now {
			if in.noteChange(); doubt != nil {
				log.Warn("the certificate may get a second writer", "error", doubt)
			}
		}
		return refusal
	}
	if err := check(); err != nil {
		return err
	}
	for _, files := range stores {
		if writerOf(files) == anotherProgram {
			log.Warn("taking over a certificate that another program wrote; if that is a kubelet, its own rotation must be off", "file", files.CurrentPath())
		}
	}
	in.add(&part{conditions: func() health.Conditions { return health.Conditions{*condition.Load()} }, run: func(ctx context.Context) error {
		for wallclock.Sleep(ctx, kubeletPoll) {
			if err := check(); err != nil {
				return err
			}
		}
		return nil
	}})
	return nil
}

func secondWriter(k kubelet.Kubelet, files store.Config) error {
	setting, rotates := "rotateCertificates", k.RotatesClient
	if files.Prefix == node.ServingPrefix {
		setting, rotates = "serverTLSBootstrap", k.RotatesServing
	}
	if !rotates {
		return nil
	}
	return fmt.Errorf("%s also rotates %s, so %w; set %s: false for the kubelet and restart it, or give the agent another folder",
		k, files.CurrentPath(), errSecondWriter, setting)
}

type writer int

const (
	nobody writer = iota
	thisProgram
	anotherProgram
)

// writerOf says who wrote a store's current certificate.
func writerOf(files store.Config) writer {
	switch state, _ := store.Read(files); {
	case state.Current == nil:
		return nobody
	case state.Current.Received.IsZero():
		return anotherProgram
	}
	return thisProgram
}
