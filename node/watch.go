package node

import (
	"context"
	"crypto/tls"
	"fmt"
	"sync"

	corev1 "k8s.io/api/core/v1"

	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/manager"
)

func (n *Node) notRead() error {
	if n.client != nil && n.ownCertificate() == nil {
		return fmt.Errorf("reading the Node %s takes a client certificate", n.config.Name)
	}
	return fmt.Errorf("the Node %s has not been read yet", n.config.Name)
}

// keepWatching watches the Node whenever there are credentials to do so. It does
// so without a serving certificate too: its requests are what finds a rebuilt cluster.
func (n *Node) keepWatching(ctx context.Context) {
	for ctx.Err() == nil {
		pair, home := n.ownCertificate(), n.link.home.Load()
		n.pauseServing(n.notRead())
		n.takeUp(pair)
		watchCtx, cancel := context.WithCancel(ctx)
		var watching sync.WaitGroup
		if pair != nil || n.client == nil {
			watching.Go(func() { n.watch(watchCtx) })
		}
		n.awaitRestart(ctx, pair, home)
		cancel()
		watching.Wait()
	}
}

// awaitRestart returns when a watch that began with pair and home has to begin again.
func (n *Node) awaitRestart(ctx context.Context, pair *tls.Certificate, home *kubeconfig) {
	for ctx.Err() == nil {
		pairChanged, homeChanged := changed(n.client), n.link.home.Changed()
		if newHome := n.link.home.Load(); !newHome.sameServer(home) || n.client == nil && !newHome.sameUser(home) {
			return
		}
		if newPair := n.ownCertificate(); newPair != pair {
			// A watch that works outlives the certificate that it began with.
			if newPair == nil || n.Status().WatchErr != nil {
				return
			}
			pair = newPair
			n.takeUp(pair)
		}
		select {
		case <-ctx.Done():
		case <-pairChanged:
		case <-homeChanged:
		}
	}
}

// takeUp follows a change of the server, or of the client certificate, which may be nil.
func (n *Node) takeUp(pair *tls.Certificate) {
	if pair != nil && pair.Leaf != n.checkedClient {
		n.setBootstrapLink(nil)
	}
	n.checkIssuer(pair)
	n.retry()
}

func (n *Node) retry() {
	for _, m := range []*manager.Manager{n.client, n.serving} {
		if m != nil {
			m.Retry()
		}
	}
}

// pauseServing keeps the serving manager from asking for addresses that may be out of date.
func (n *Node) pauseServing(why error) {
	n.setErr(watchErr, why)
	if n.serving != nil {
		n.serving.ClearTemplate(why)
	}
}

func (n *Node) watch(ctx context.Context) {
	stream := listwatch.Stream[*corev1.Node, *corev1.NodeList]{API: n.api.nodes, FieldSelector: listwatch.ByName(n.config.Name)}
	follower, read, failing := addressFollower{config: n.config, serving: n.serving}, false, false
	for object, err := range stream.One(ctx) {
		if err != nil {
			err = fmt.Errorf("cannot read the Node %s: %w", n.config.Name, err)
			if n.setErr(watchErr, err) {
				n.config.Logger.Warn("will try again", "error", err)
			}
			if failing = true; !read {
				n.pauseServing(err)
			}
			continue
		}
		if read = true; n.serving != nil {
			follower.update(object)
		}
		if n.setErr(watchErr, nil); failing {
			failing = false
			n.config.Logger.Info("the Node can be read again")
			n.retry()
		}
	}
}
