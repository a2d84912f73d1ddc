package fleet

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"

	"github.com/certrotor/certrotor/internal/chain"
	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
)

const (
	probeTimeout = 5 * time.Second
	probesAtOnce = 64
	kubeletPort  = 10250
)

type probeResult struct {
	certificate *Certificate
	err         error
}

// Probe reads the serving certificate of each node without a report, by a handshake with its kubelet's port.
func (v *View) Probe(ctx context.Context) error {
	api, err := kube.Nodes().On(v.conn, "")
	if err != nil {
		return err
	}
	addresses := map[string]string{}
	err = listwatch.Stream[*corev1.Node, *corev1.NodeList]{API: api, LabelSelector: v.selector}.Each(ctx, func(object *corev1.Node) {
		if n := v.node(object.Name); n.Name != "" && n.Report == nil {
			addresses[n.Name] = kubeletAddress(object.Status)
		}
	})
	if err != nil {
		return fmt.Errorf("read the Nodes' addresses: %w", err)
	}
	results := map[string]probeResult{}
	var probes errgroup.Group
	probes.SetLimit(probesAtOnce)
	for name, address := range addresses {
		probes.Go(func() error {
			certificate, err := probe(ctx, address)
			v.mu.Lock()
			defer v.mu.Unlock()
			results[name] = probeResult{certificate, err}
			return nil
		})
	}
	_ = probes.Wait()
	v.mu.Lock()
	defer v.mu.Unlock()
	v.probes = results
	return nil
}

// kubeletAddress prefers an InternalIP. It is empty if there is no address.
func kubeletAddress(status corev1.NodeStatus) string {
	i := max(0, slices.IndexFunc(status.Addresses, func(a corev1.NodeAddress) bool { return a.Type == corev1.NodeInternalIP }))
	if len(status.Addresses) == 0 || status.Addresses[i].Address == "" {
		return ""
	}
	return net.JoinHostPort(status.Addresses[i].Address, fmt.Sprint(cmp.Or(status.DaemonEndpoints.KubeletEndpoint.Port, kubeletPort)))
}

func probe(ctx context.Context, address string) (*Certificate, error) {
	if address == "" {
		return nil, errors.New("the Node has no address")
	}
	var served []*x509.Certificate
	// Nothing is sent, and an expired certificate is what it looks for. A server that wants a client certificate has shown its own by then.
	dialer := tls.Dialer{NetDialer: &net.Dialer{Timeout: probeTimeout}, Config: &tls.Config{
		InsecureSkipVerify: true,
		VerifyConnection:   func(state tls.ConnectionState) error { served = state.PeerCertificates; return nil },
	}}
	conn, err := dialer.DialContext(ctx, "tcp", address)
	if err == nil {
		_ = conn.Close()
	} else if served == nil {
		return nil, err
	}
	leaf := chain.Effective(served[0], served[1:])
	return &Certificate{
		Name: Serving, NotAfter: leaf.NotAfter, Issuer: printable(leaf.Issuer.String()), IssuerKeys: issuerKeys(leaf, served[1:]),
		// A kubelet rotates with a tenth of the lifetime left, at the latest.
		RotateAt: leaf.NotAfter.Add(-max(0, leaf.NotAfter.Sub(leaf.NotBefore)) / 10),
	}, nil
}
