package node

import "github.com/certrotor/certrotor/store"

// A bootstrap opens two connections, each right after a write that it must wait for.
// So each dial starts ahead of its write, and the two overlap.

// prepareBootstrap dials with the bootstrap credentials, while the first key is stored.
func (n *Node) prepareBootstrap() {
	if n.ownCertificate() != nil {
		return
	}
	if l, err := n.connectAs(n.config.BootstrapKubeconfig); err == nil {
		l.Prepare(l.route.Load().target(nil))
		n.enrolment.prepared.Store(l)
	}
}

// A clientStore dials with a bootstrap's certificate, while that is stored.
type clientStore struct {
	*store.Files
	node *Node
}

func (s clientStore) Save(entry store.Entry) error {
	if n := s.node; n.ownCertificate() == nil {
		n.link.Prepare(n.link.route.Load().target(entry.Pair))
	}
	return s.Files.Save(entry)
}
