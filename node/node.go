// Package node gives an agent a kubelet's identity: a client certificate for
// the API server, and a serving certificate for the addresses of its Node.
//
// It starts from a bootstrap kubeconfig, and goes back to that file whenever the
// client certificate has expired, names another node or is no longer accepted.
package node

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"

	"k8s.io/client-go/rest"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/store"
)

// A Node is safe for concurrent use.
type Node struct {
	config          Config
	client, serving *manager.Manager
	stores          []*store.Files

	link *link
	api  api
	// bootstrapLink is the link of the latest bootstrap, until that has ended.
	bootstrapLink atomic.Pointer[link]
	// checkedClient is the client certificate that checkIssuer saw last, or the one stored at the start.
	checkedClient *x509.Certificate

	statusMu sync.Mutex
	status   latest.Value[Status]
	started  atomic.Bool
}

// New checks config and loads the stored certificates, so that they can be
// served at once. It sends nothing. The certificates stay locked against other
// writers until [Node.Run] returns, or until [Node.Close].
func New(config Config) (*Node, error) {
	config, err := config.complete()
	if err != nil {
		return nil, err
	}
	home, err := config.findHome()
	if err != nil {
		return nil, err
	}
	n := &Node{config: config}
	n.status.Store(new(Status))
	if n.link = config.newLink(home, n.ownCertificate); config.NoClient {
		n.link.certificate = nil
	}
	if n.api, err = n.link.connect(); err != nil {
		return nil, err
	}
	if err := n.newManagers(home); err != nil {
		n.close()
		return nil, err
	}
	n.pauseServing(n.notRead())
	return n, nil
}

// findHome returns the kubeconfig, or the bootstrap kubeconfig if that can stand in for it.
func (c Config) findHome() (*kubeconfig, error) {
	home, err := readKubeconfig(c.Kubeconfig)
	switch {
	case err == nil:
		return home, nil
	case c.NoClient:
		return nil, fmt.Errorf("%w; with no client certificate to keep, the kubeconfig must work as it is", err)
	case c.BootstrapKubeconfig == "":
		return nil, fmt.Errorf("%w; mend the kubeconfig, or name a bootstrap kubeconfig", err)
	}
	if home, err = readKubeconfig(c.BootstrapKubeconfig); err != nil {
		return nil, fmt.Errorf("%w; the bootstrap kubeconfig must name a server until there is a usable %s", err, c.Kubeconfig)
	}
	if info, err := os.Stat(c.Kubeconfig); err == nil && !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is not a file; name a file for the kubeconfig", c.Kubeconfig)
	}
	if err := os.MkdirAll(filepath.Dir(c.Kubeconfig), 0o755); err != nil {
		return nil, fmt.Errorf("%w; put the kubeconfig in a folder that this user can write", err)
	}
	return home, nil
}

func (n *Node) newManagers(home *kubeconfig) (err error) {
	c := n.config
	if !c.NoClient {
		config := manager.Config{
			Spec: c.clientSpec(), Template: &csr.Template{Subject: c.subject()}, ClientFor: n.clientFor,
			Logger: c.Logger.With("certificate", "client"),
		}
		// kubeadm embeds the first certificate, and deletes the bootstrap file.
		if c.owns(home.pair) && !sameFile(home.user.ClientCertificate, n.clientPath()) {
			config.Bootstrap = home.pair
		}
		if n.client, err = n.newManager(ClientPrefix, config); err != nil {
			return err
		}
		n.checkedClient = n.client.Status().Certificate
	}
	if !c.NoServing {
		config := manager.Config{Spec: c.servingSpec(), Client: n.api.requests, Logger: c.Logger.With("certificate", "serving")}
		if n.serving, err = n.newManager(ServingPrefix, config); err != nil {
			return err
		}
	}
	return nil
}

func (n *Node) newManager(prefix string, config manager.Config) (*manager.Manager, error) {
	files, err := store.Open(store.Config{Dir: n.config.Dir, Prefix: prefix, Keep: n.config.Keep})
	if err != nil {
		return nil, err
	}
	n.stores = append(n.stores, files)
	config.Store, config.KeyType, config.Window = files, n.config.KeyType, n.config.Window
	return manager.New(config)
}

func (n *Node) clientPath() string {
	return store.Config{Dir: n.config.Dir, Prefix: ClientPrefix}.CurrentPath()
}

// Run keeps the certificates valid until ctx ends. It then closes the
// connections to the API server, unlocks the certificates and returns nil.
// A Node runs once, and runs its managers itself.
func (n *Node) Run(ctx context.Context) error {
	if n.started.Swap(true) {
		return errors.New("the node has already been run or closed")
	}
	defer n.close()
	var clientErr, servingErr error
	var running sync.WaitGroup
	if n.client != nil {
		running.Go(func() { clientErr = n.client.Run(ctx) })
		running.Go(func() { n.keepKubeconfig(ctx) })
		running.Go(func() { n.awaitNewBootstrap(ctx) })
	}
	if n.serving != nil {
		running.Go(func() { servingErr = n.serving.Run(ctx) })
	}
	running.Go(func() { n.keepWatching(ctx) })
	running.Go(func() { n.guard(ctx) })
	running.Wait()
	return errors.Join(clientErr, servingErr)
}

// Close unlocks the certificates of a Node that will not be run. Once Run has
// been called it does nothing, so it is safe to defer.
func (n *Node) Close() {
	if !n.started.Swap(true) {
		n.close()
	}
}

func (n *Node) close() {
	n.link.close()
	n.setBootstrapLink(nil)
	for _, files := range n.stores {
		_ = files.Close()
	}
}

// Client returns the manager of the client certificate, or nil with [Config.NoClient].
func (n *Node) Client() *manager.Manager { return n.client }

// Serving returns the manager of the serving certificate, or nil with [Config.NoServing].
func (n *Node) Serving() *manager.Manager { return n.serving }

// RESTConfig returns a new config that reaches the API server as this node. Each
// request uses the newest client certificate, and one that is running is not cut off.
func (n *Node) RESTConfig() *rest.Config { return n.link.restConfig() }
