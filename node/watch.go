package node

import (
	"context"
	"crypto/tls"
	"fmt"
	"sync"

	corev1 "k8s.io/api/core/v1"

	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/manager"
)

// A nodeReading has the Node, or why it is not known, or neither if it does not exist.
type nodeReading struct {
	object  *corev1.Node
	unknown error
}

// Object returns the Node object from the node's own watch, or nil if it does
// not exist or has not been read. The caller must not modify it.
func (n *Node) Object() *corev1.Node { return n.object.Load().object }

// ObjectChanged returns a channel that is closed when [Node.Object] next changes.
func (n *Node) ObjectChanged() <-chan struct{} { return n.object.Changed() }

// forgetObject keeps the serving manager from asking for addresses that may be out of date.
func (n *Node) forgetObject(why error) {
	n.object.Store(&nodeReading{unknown: why})
	n.updateStatus(func(s *Status) { s.WatchErr = why })
}

func (n *Node) notRead() error {
	if n.clientReady() != nil {
		return fmt.Errorf("reading the Node %s takes a client certificate", n.config.Name)
	}
	return fmt.Errorf("the Node %s has not been read yet", n.config.Name)
}

// keepWatching watches the Node whenever there are credentials to do so. It does
// so without a serving certificate too: its requests are what finds a rebuilt cluster.
func (n *Node) keepWatching(ctx context.Context) {
	for ctx.Err() == nil {
		pair, used := n.ownCertificate(), n.api.endpoint.Load()
		n.forgetObject(n.notRead())
		n.retry()
		watchCtx, cancel := context.WithCancel(ctx)
		var watching sync.WaitGroup
		if pair != nil || n.client == nil {
			watching.Go(func() { n.watch(watchCtx) })
		}
		n.awaitRestart(ctx, pair, used)
		cancel()
		watching.Wait()
	}
}

// awaitRestart returns when a watch that began with pair and used has to begin
// again. One that works outlives the credentials and the CAs that it began with.
func (n *Node) awaitRestart(ctx context.Context, pair *tls.Certificate, used *endpoint) {
	for range latest.Changes(ctx, changed(n.client), n.api.endpoint.Changed) {
		if newPair, next := n.ownCertificate(), n.api.endpoint.Load(); newPair != pair || next.config != used.config {
			// A busy server is no less so for new credentials, so its back-offs go on.
			err := n.Status().WatchErr
			if err != nil && !retry.IsBusy(err) || n.client != nil && newPair == nil || !next.SameAddress(used.File) {
				return
			}
			if pair, used = newPair, next; err == nil {
				n.retry()
			}
		}
	}
}

func (n *Node) retry() {
	for _, m := range []*manager.Manager{n.client, n.serving} {
		if m != nil {
			m.Retry()
		}
	}
}

func (n *Node) watch(ctx context.Context) {
	var fault retry.Fault
	failures := 0
	for object, err := range n.api.nodes.Stream(listwatch.ByName(n.config.Name)).One(ctx) {
		unread := n.object.Load().unknown != nil
		if err != nil {
			err = fmt.Errorf("cannot read the Node %s: %w", n.config.Name, err)
		}
		if err == nil || unread {
			n.object.Store(&nodeReading{object, err})
		}
		if !retry.Same(err, n.Status().WatchErr) {
			n.updateStatus(func(s *Status) { s.WatchErr = err })
		}
		// The end of an outage ends the managers' back-offs too. A list that gets past
		// a rate limit is no such end, and neither is one between two failed watches.
		if err == nil && failures > 1 && !retry.IsBusy(fault.Err()) {
			n.retry()
		}
		if failures++; err == nil {
			failures = 0
		}
		if changed := fault.Set(err); changed && err != nil {
			n.config.Logger.Warn("will try again", "error", err)
		} else if changed {
			n.config.Logger.Info("the Node can be read again")
		}
	}
}
