package node

import (
	"context"
	"fmt"

	"github.com/certrotor/certrotor/manager"
)

// Status is what the statuses of a Node's two managers leave out.
type Status struct {
	// WatchErr says why the Node object is not being followed, or is nil.
	WatchErr error
	// KubeconfigErr is set while writing the kubeconfig fails and is being retried.
	KubeconfigErr error
}

// Status returns a snapshot.
func (n *Node) Status() Status { return *n.status.Load() }

// StatusChanged returns a channel that is closed when [Node.Status] next changes.
func (n *Node) StatusChanged() <-chan struct{} { return n.status.Changed() }

// setErr sets one field of the status, and reports whether that is news.
func (n *Node) setErr(field func(*Status) *error, err error) bool {
	n.statusMu.Lock()
	defer n.statusMu.Unlock()
	status := n.Status()
	if fmt.Sprint(*field(&status)) == fmt.Sprint(err) {
		return false
	}
	*field(&status) = err
	n.status.Store(&status)
	return true
}

func watchErr(s *Status) *error      { return &s.WatchErr }
func kubeconfigErr(s *Status) *error { return &s.KubeconfigErr }

// Ready returns nil if the certificates are in hand, valid and this node's, or else says why not.
func (n *Node) Ready() error {
	if n.client != nil && n.ownCertificate() == nil {
		return fmt.Errorf("no client certificate: %s", n.client.Status())
	}
	if n.serving == nil {
		return nil
	}
	pair := n.serving.Current()
	if pair == nil {
		return fmt.Errorf("no serving certificate: %s", n.serving.Status())
	}
	if other := nodeOf(pair); other != "" && other != n.config.Name {
		return fmt.Errorf("the serving certificate names another node, %q: %s", other, n.serving.Status())
	}
	return nil
}

// Wait returns as soon as the Node is [Node.Ready]. If ctx ends first, the error says why it is not.
func (n *Node) Wait(ctx context.Context) error {
	for {
		client, serving := changed(n.client), changed(n.serving)
		err := n.Ready()
		if err == nil {
			return nil
		}
		select {
		case <-client:
		case <-serving:
		case <-ctx.Done():
			return fmt.Errorf("%w: %w", err, ctx.Err())
		}
	}
}

// changed never fires for a certificate that is not kept.
func changed(m *manager.Manager) <-chan struct{} {
	if m == nil {
		return nil
	}
	return m.Changed()
}
