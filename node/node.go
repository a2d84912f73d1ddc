// Package node gives an agent a kubelet's identity: a client certificate for
// the API server, and a serving certificate for the addresses of its Node.
//
// It starts from a bootstrap kubeconfig, and goes back to that file whenever the
// client certificate has expired, names another node or is no longer accepted.
//
// # The kubeconfig
//
// The node writes Config.Kubeconfig once it has a client certificate, with the cluster's entry of the file that the bootstrap used.
// A kubeconfig that embeds this node's certificate, as kubeadm writes it, is replaced at once. One with a token or another
// program's certificate is used to ask, and stays unless a bootstrap file works. A replaced file stays as NAME.replaced-CHECKSUM.
//
// If the server fails and the bootstrap file names another server or CA, the node moves there when that file is the
// newer one, or when the old CA no longer verifies. A client certificate from a new CA has the serving one replaced too.
package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"sync"
	"sync/atomic"

	"k8s.io/client-go/rest"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/kubeconfig"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/store"
)

// A Node is safe for concurrent use.
type Node struct {
	config Config
	// Each part builds on the ones above it.
	cas             clusterCAs
	clock           serverClock
	api             *apiClient
	enrolment       enrolment
	client, serving *manager.Manager
	object          latest.Value[nodeReading]

	stores   []*store.Files
	statusMu sync.Mutex
	status   latest.Value[Status]
	started  atomic.Bool
}

// New checks config and loads the stored certificates, so that they can be
// served at once. It sends nothing. The certificates stay locked against other
// writers until [Node.Run] returns, or until [Node.Close].
func New(config Config) (*Node, error) {
	config, file, err := config.prepare()
	if err != nil {
		return nil, err
	}
	if file.Path != config.Kubeconfig {
		if err := disk.MkdirAllMasked(filepath.Dir(config.Kubeconfig), 0o755); err != nil {
			return nil, fmt.Errorf("%w; put the kubeconfig in a folder that this user can write", err)
		}
	}
	n := &Node{config: config}
	n.status.Store(new(Status))
	n.loadCAs()
	first, err := n.endpointOf(n.cas.applyTo(file))
	if err != nil {
		return nil, err
	}
	n.logLeftOut(file)
	if n.api, err = n.newAPIClient(first, n.ownCertificate); err != nil {
		return nil, err
	}
	if err := n.newManagers(file); err != nil {
		n.close()
		return nil, err
	}
	n.writeStandInCAs()
	if adopted := n.cas.adopted.Load(); adopted != nil {
		n.completeChainsFrom(adopted.cas)
	}
	n.forgetObject(n.notRead())
	if n.serving != nil {
		n.serving.ClearTemplate(n.notRead())
	}
	return n, nil
}

func (n *Node) newManagers(file *kubeconfig.File) error {
	c := n.config
	if !c.NoClient {
		files, err := n.openStore(ClientPrefix)
		if err != nil {
			return err
		}
		config := manager.Config{
			Spec: c.clientSpec(), Template: &csr.Template{Subject: c.subject()}, ClientFor: n.clientFor,
			Store: files, Logger: c.Logger.With("certificate", "client"),
		}
		// kubeadm embeds the first certificate, and deletes the bootstrap file.
		if pair, _ := c.pairOutsideStore(file); c.owns(pair) {
			config.Bootstrap = pair
		}
		if n.client, err = n.newManager(config); err != nil {
			return err
		}
	}
	if c.NoServing {
		return nil
	}
	files, err := n.openStore(ServingPrefix)
	if err != nil {
		return err
	}
	n.serving, err = n.newManager(manager.Config{Spec: c.servingSpec(), Client: n.api.requests, Store: files, Logger: c.Logger.With("certificate", "serving")})
	return err
}

// openStore returns a store that closes with the node.
func (n *Node) openStore(prefix string) (*store.Files, error) {
	files, err := store.Open(n.config.files(prefix))
	if err == nil {
		n.stores = append(n.stores, files)
	}
	return files, err
}

func (n *Node) newManager(config manager.Config) (*manager.Manager, error) {
	config.KeyType, config.Keys, config.Window = n.config.KeyType, n.config.Keys, n.config.Window
	if n.config.HostKey != nil {
		config.Clock = &n.clock
	}
	return manager.New(config)
}

// Run keeps the certificates valid until ctx ends. It then closes the
// connections to the API server, unlocks the certificates and returns nil.
// A Node runs once, and runs its managers itself.
func (n *Node) Run(ctx context.Context) error {
	if !n.started.CompareAndSwap(false, true) {
		return errors.New("the node has already been run or closed")
	}
	defer n.close()
	var clientErr, servingErr error
	var running sync.WaitGroup
	if n.client != nil && n.serving != nil {
		stored := n.client.Status().Certificate
		running.Go(func() { n.followIssuer(ctx, stored) })
	}
	if n.client != nil {
		running.Go(func() { clientErr = n.client.Run(ctx) })
	}
	if n.serving != nil {
		running.Go(func() { servingErr = n.serving.Run(ctx) })
		running.Go(func() { n.followAddresses(ctx) })
	}
	filesChanged := latest.NewWakeup()
	running.Go(func() { n.pollFiles(ctx, filesChanged) })
	running.Go(func() { n.keepKubeconfig(ctx, filesChanged) })
	running.Go(func() { n.keepWatching(ctx) })
	running.Wait()
	return errors.Join(clientErr, servingErr)
}

// Close unlocks the certificates of a Node that will not be run. Once Run has
// been called it does nothing, so it is safe to defer.
func (n *Node) Close() {
	if n.started.CompareAndSwap(false, true) {
		n.close()
	}
}

func (n *Node) close() {
	n.api.close()
	n.enrolment.api.Load().close()
	for _, files := range n.stores {
		_ = files.Close()
	}
}

// Client returns the manager of the client certificate, or nil with [Config.NoClient].
func (n *Node) Client() *manager.Manager { return n.client }

// Serving returns the manager of the serving certificate, or nil with [Config.NoServing].
func (n *Node) Serving() *manager.Manager { return n.serving }

// RESTConfig returns a new config that reaches the API server as this node. It
// works as one from package transport does, and also follows the server and its CAs.
func (n *Node) RESTConfig() *rest.Config { return n.api.restConfig() }

// Status is what the statuses of a Node's two managers leave out. Each fault is being retried.
type Status struct {
	// WatchErr says why the Node object is not being followed.
	WatchErr error
	// KubeconfigErr says why the kubeconfig cannot be written.
	KubeconfigErr error
	// CAErr says why the latest bundle from [Node.SetCAs] has not been adopted.
	CAErr error
}

// Status returns a snapshot.
func (n *Node) Status() Status { return *n.status.Load() }

// StatusChanged returns a channel that is closed when [Node.Status] or [Node.CAs] next changes.
func (n *Node) StatusChanged() <-chan struct{} { return n.status.Changed() }

func (n *Node) updateStatus(change func(*Status)) {
	n.statusMu.Lock()
	defer n.statusMu.Unlock()
	status := n.Status()
	change(&status)
	n.status.Store(&status)
}

// Ready returns nil if there are valid certificates for this node, or else says
// why not. Its error wraps the [manager.Status.Err] of the one that is missing.
func (n *Node) Ready() error {
	if err := n.clientReady(); err != nil || n.serving == nil {
		return err
	}
	pair := n.serving.Current()
	if pair == nil {
		return notReady{"no serving certificate", n.serving.Status()}
	}
	if other := nodeOf(pair.Leaf); other != "" && other != n.config.Name {
		return notReady{fmt.Sprintf("the serving certificate names another node, %q", other), n.serving.Status()}
	}
	return nil
}

func (n *Node) clientReady() error {
	if n.client != nil && n.ownCertificate() == nil {
		return notReady{"no client certificate", n.client.Status()}
	}
	return nil
}

type notReady struct {
	what   string
	status manager.Status
}

func (e notReady) Error() string { return e.what + ": " + e.status.String() }
func (e notReady) Unwrap() error { return e.status.Err }

// Wait returns as soon as the Node is [Node.Ready]. If ctx ends first, the error says why it is not.
func (n *Node) Wait(ctx context.Context) error { return n.waitUntil(ctx, n.Ready) }

// WaitClient returns as soon as [Node.RESTConfig] has credentials. An agent that registers
// its own Node does so between WaitClient and Wait, since the serving certificate needs the Node.
func (n *Node) WaitClient(ctx context.Context) error { return n.waitUntil(ctx, n.clientReady) }

func (n *Node) waitUntil(ctx context.Context, ready func() error) (err error) {
	for range latest.Changes(ctx, changed(n.client), changed(n.serving)) {
		if err = ready(); err == nil {
			return nil
		}
	}
	return fmt.Errorf("%w: %w", cmp.Or(ready(), err), ctx.Err())
}

// changed returns m.Changed, which never fires for a certificate that is not kept.
func changed(m *manager.Manager) func() <-chan struct{} {
	if m == nil {
		return func() <-chan struct{} { return nil }
	}
	return m.Changed
}
