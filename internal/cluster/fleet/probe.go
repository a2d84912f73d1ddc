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
	"github.com/certrotor/certrotor/internal/names"
	"github.com/certrotor/certrotor/internal/pemfile"
)

const (
	// One probe takes at most probeTimeout, and all of them together probeRound.
	probeTimeout, probeRound = 5 * time.Second, time.Minute
	probesAtOnce             = 256
	kubeletPort              = 10250
)

var errNotProbed = errors.New("no answer yet")

type probeResult struct {
	certificate *Certificate
	err         error
}

// A kubelet is what a Node's status says of the server on it.
type kubelet struct {
	// host is the address to dial, and port is zero if no kubelet has registered one.
	host  string
	port  int32
	names []string
}

// readKubelet prefers an InternalIP.
func readKubelet(object *corev1.Node) kubelet {
	k, addresses := kubelet{port: object.Status.DaemonEndpoints.KubeletEndpoint.Port, names: []string{object.Name}}, object.Status.Addresses
	for _, address := range addresses {
		k.names = append(k.names, address.Address)
	}
	if len(addresses) > 0 {
		k.host = addresses[max(0, slices.IndexFunc(addresses, func(a corev1.NodeAddress) bool { return a.Type == corev1.NodeInternalIP }))].Address
	}
	return k
}

// needsProbe is false for a host that runs no kubelet, and whose agent reports its serving certificate.
func (n Node) needsProbe() bool {
	return n.kubelet.port != 0 || n.Report == nil || !n.Report.keeps(Serving)
}

// Probe reads the certificate that each kubelet serves, by a handshake with its port. That must name
// its node, and be from one of cas or of the kubeconfig's. A node that is not reached before ctx
// ends keeps its earlier result, and without one its probe has failed.
func (v *View) Probe(ctx context.Context, cas CAs) {
	ctx, cancel := context.WithTimeout(ctx, probeRound)
	defer cancel()
	trusted, _ := pemfile.ParseBundle(v.conn.CAs())
	cas = slices.Concat(cas, trusted.Certificates)
	nodes, _ := v.Nodes()
	v.mu.Lock()
	results := make(map[string]probeResult, len(nodes))
	for _, n := range nodes {
		results[n.Name] = v.probes[n.Name]
	}
	v.probes = results
	v.mu.Unlock()
	var probes errgroup.Group
	probes.SetLimit(probesAtOnce)
	for _, n := range nodes {
		if n.needsProbe() && ctx.Err() == nil {
			probes.Go(func() error {
				certificate, err := n.probe(ctx, cas)
				v.mu.Lock()
				defer v.mu.Unlock()
				if err == nil || ctx.Err() == nil {
					results[n.Name] = probeResult{certificate, err}
				}
				return nil
			})
		}
	}
	_ = probes.Wait()
}

func (n Node) probe(ctx context.Context, cas CAs) (*Certificate, error) {
	if n.kubelet.host == "" {
		return nil, errors.New("the Node has no address")
	}
	var served []*x509.Certificate
	var provedKey bool
	// Nothing is sent, and the certificate is verified below, so that a bad one can be described.
	dialer := tls.Dialer{NetDialer: &net.Dialer{Timeout: probeTimeout}, Config: &tls.Config{
		InsecureSkipVerify: true,
		VerifyConnection:   func(state tls.ConnectionState) error { served = state.PeerCertificates; return nil },
		// A server that wants a client certificate has signed with its own key by then.
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
			provedKey = true
			return new(tls.Certificate), nil
		},
	}}
	conn, err := dialer.DialContext(ctx, "tcp", net.JoinHostPort(n.kubelet.host, fmt.Sprint(cmp.Or(n.kubelet.port, kubeletPort))))
	if err == nil {
		_ = conn.Close()
	} else if !provedKey {
		return nil, err
	}
	certificate := describeChain(Serving, served, cas)
	if err := n.verify(served, cas); err != nil {
		certificate.Problem = printable(err.Error())
	}
	return certificate, nil
}

// verify leaves an expiry to the caller, which has the date.
func (n Node) verify(served []*x509.Certificate, cas CAs) error {
	leaf := served[0]
	options := x509.VerifyOptions{
		Roots: chain.Pool(cas), Intermediates: chain.Pool(served[1:]), CurrentTime: earliest(time.Now(), chain.Effective(leaf, served[1:]).NotAfter),
	}
	if _, err := leaf.Verify(options); err != nil {
		return fmt.Errorf("it does not verify under the CAs of the kubeconfig or of a gate: %w", err)
	}
	if other := names.NodeOf(leaf.Subject); other != "" && other != n.Name {
		return fmt.Errorf("it belongs to the node %q", other)
	}
	if !slices.ContainsFunc(n.kubelet.names, func(name string) bool { return leaf.VerifyHostname(name) == nil }) {
		return errors.New("it names neither the node nor any of its addresses")
	}
	return nil
}
