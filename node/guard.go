package node

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/certrotor/certrotor/internal/chance"
	"github.com/certrotor/certrotor/jitter"
)

// passingFault is how long a failure must last before the guard acts on it.
const passingFault = 5 * time.Second

// guard looks into a link that keeps failing: the cluster may have moved, have a
// new CA, or have been rebuilt. It sends nothing during a plain outage.
func (n *Node) guard(ctx context.Context) {
	backoff := jitter.Backoff{Min: passingFault, Max: jitter.APIBackoff().Max}
	for {
		if _, err := n.link.trouble.Wait(ctx); err != nil {
			return
		}
		var rejected *tls.Certificate
		n.link.reread()
		for round := 1; ; round++ {
			trouble := n.lastingTrouble(ctx, backoff.Delay(round, chance.Fraction()))
			if trouble == nil {
				break
			}
			// After an edit, the trouble may be the old server's.
			if edited, pair := n.link.reread(), n.ownCertificate(); !edited && pair != nil && pair != rejected {
				if refusal := n.examine(ctx, trouble); refusal != nil {
					rejected = pair
					n.client.SetRejected(pair, refusal)
				}
			}
		}
		if rejected != nil {
			n.client.SetRejected(nil, nil)
		}
		if ctx.Err() != nil {
			return
		}
	}
}

// lastingTrouble returns nil as soon as the link has no trouble. Otherwise it
// returns that after a wait, which a change of the files cuts short.
func (n *Node) lastingTrouble(ctx context.Context, wait time.Duration) error {
	dates := func() [3]int64 {
		return [3]int64{modified(n.config.BootstrapKubeconfig), modified(n.config.Kubeconfig), modified(n.link.home.Load().cluster.CertificateAuthority)}
	}
	for over, poll, before := time.After(wait), time.Tick(time.Second), dates(); ; {
		changed, trouble := n.link.trouble.Changed(), n.link.trouble.Load()
		if trouble == nil {
			return nil
		}
		select {
		case <-ctx.Done():
			return nil
		case <-over:
			return *trouble
		case <-poll:
			if dates() != before {
				return *trouble
			}
		case <-changed:
		}
	}
}

// examine returns an error if the client certificate has to be replaced.
func (n *Node) examine(ctx context.Context, trouble error) error {
	if isRefusal(trouble) {
		if trouble = n.probe(ctx, n.api); isRefusal(trouble) {
			return trouble
		}
	}
	other, err := readKubeconfig(n.config.BootstrapKubeconfig)
	if trouble == nil || err != nil || other.sameServer(n.link.home.Load()) {
		return nil
	}
	// An outage alone is no reason to go back to an older file's server.
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](trouble)
	if !untrusted && modified(other.path) <= modified(n.config.Kubeconfig) {
		return nil
	}
	link := n.config.newLink(other, n.ownCertificate)
	defer link.close()
	there, err := link.connect()
	if err == nil {
		err = n.probe(ctx, there)
	}
	if isRefusal(err) {
		return fmt.Errorf("%s names a new cluster: %w", other.path, err)
	}
	if err == nil {
		n.config.Logger.Info("moving to the API server of the bootstrap kubeconfig", "server", other.server.Redacted(), "error", trouble)
		n.link.moveTo(other)
	}
	return nil
}

// probe returns nil if the API server accepts the client certificate.
func (n *Node) probe(ctx context.Context, at api) error {
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	_, err := at.nodes.Get(ctx, n.config.Name, metav1.GetOptions{})
	switch {
	case apierrors.IsUnauthorized(err):
		return errUnauthorized
	case apierrors.IsNotFound(err) || apierrors.IsForbidden(err):
		return nil
	}
	return err
}

// isRefusal is true for a 401, and for the TLS alert of a proxy that checks client certificates.
func isRefusal(err error) bool {
	op, isNetwork := errors.AsType[*net.OpError](err)
	return errors.Is(err, errUnauthorized) || isNetwork && op.Op == "remote error"
}
