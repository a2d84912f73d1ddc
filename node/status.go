package node

import (
	"cmp"
	"context"
	"fmt"

	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/manager"
)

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
