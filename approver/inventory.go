package approver

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/http/httptrace"
	"net/netip"
	"slices"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"

	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/names"
	"github.com/certrotor/certrotor/internal/pin"
	"github.com/certrotor/certrotor/internal/retry"
)

// NodeRestriction keeps a kubelet from giving its Node either label.
const (
	controlPlaneLabel = "node-role.kubernetes.io/control-plane"
	masterLabel       = "node-role.kubernetes.io/master"
)

// An inventory is all that a verdict needs of the cluster: who lists which address, and who has which key.
type inventory struct {
	nodes map[string]nodeSummary
	// nodesByAddress nearly always has one node for an address, where a set would take ten times the memory.
	nodesByAddress map[names.Address][]string
	// serviceIPs and apiServerNames only grow, since clients go on using a former address.
	serviceIPs     []netip.Addr
	apiServerNames map[names.Address]bool

	id      string
	pins    map[string]storedPin
	revoked pin.Revocations
	// keyHolders has a host for each pinned fingerprint, and for each that is being pinned.
	keyHolders map[string]string
	// revokedKeys has the host with which each fingerprint was revoked.
	revokedKeys map[string]string
	// clones has the hosts whose pins say that a clone was seen.
	clones map[string]bool
}

type nodeSummary struct {
	// addresses are sorted, without repeats and those that no certificate can hold.
	addresses           []names.Address
	controlPlane, ready bool
}

type storedPin struct {
	pin.Pin
	resourceVersion string
}

func newInventory() *inventory {
	return &inventory{
		nodes: map[string]nodeSummary{}, nodesByAddress: map[names.Address][]string{}, apiServerNames: map[names.Address]bool{},
		pins: map[string]storedPin{}, keyHolders: map[string]string{}, clones: map[string]bool{},
	}
}

func (v *inventory) putPin(host string, stored storedPin) {
	v.removePin(host)
	v.pins[host] = stored
	if !stored.CloneSeen.IsZero() {
		v.clones[host] = true
	}
	for _, fingerprint := range stored.Fingerprints {
		v.keyHolders[fingerprint] = host
	}
}

func (v *inventory) removePin(host string) {
	for _, fingerprint := range v.pins[host].Fingerprints {
		if v.keyHolders[fingerprint] == host {
			delete(v.keyHolders, fingerprint)
		}
	}
	delete(v.pins, host)
	delete(v.clones, host)
}

// countClones leaves out the hosts that have been revoked since.
func (v *inventory) countClones() (count int) {
	for host := range v.clones {
		if !v.revoked.Blocks(host) {
			count++
		}
	}
	return count
}

func (v *inventory) has(node string) bool {
	_, found := v.nodes[node]
	return found
}

// put records a Node, and returns the nodes whose requests may now fare differently.
func (v *inventory) put(node string, now nodeSummary) (affected []string) {
	if old, found := v.nodes[node]; found && slices.Equal(old.addresses, now.addresses) && old.controlPlane == now.controlPlane && old.ready == now.ready {
		return nil
	}
	affected = v.remove(node)
	v.nodes[node] = now
	for _, address := range now.addresses {
		v.nodesByAddress[address] = append(v.nodesByAddress[address], node)
	}
	return affected
}

// remove forgets a Node, and returns it with the nodes that now list one of its addresses alone.
func (v *inventory) remove(node string) (affected []string) {
	for _, address := range v.nodes[node].addresses {
		rest := slices.DeleteFunc(v.nodesByAddress[address], func(other string) bool { return other == node })
		v.nodesByAddress[address] = rest
		switch len(rest) {
		case 0:
			delete(v.nodesByAddress, address)
		case 1:
			affected = append(affected, rest[0])
		}
	}
	delete(v.nodes, node)
	return append(affected, node)
}

func summarize(node *corev1.Node) nodeSummary {
	addresses := make([]names.Address, 0, len(node.Status.Addresses))
	for _, entry := range node.Status.Addresses {
		if address, err := names.ParseAddress(entry.Address); err == nil {
			addresses = append(addresses, address)
		}
	}
	slices.SortFunc(addresses, func(a, b names.Address) int { return cmp.Or(a.IP.Compare(b.IP), cmp.Compare(a.DNS, b.DNS)) })
	_, isControlPlane := node.Labels[controlPlaneLabel]
	_, isMaster := node.Labels[masterLabel]
	return nodeSummary{
		addresses: slices.Compact(addresses), controlPlane: isControlPlane || isMaster, ready: kube.IsReady(node),
	}
}

const apiServerService = "kubernetes"

// followService learns the API server's Service IP. Once it is known, neither
// an error nor the loss of the Service holds up a verdict.
func (l *loop) followService(ctx context.Context) {
	stream := listwatch.Stream[*corev1.Service, *corev1.ServiceList]{API: l.config.Services, FieldSelector: listwatch.ByName(apiServerService)}
	l.startSource(ctx, errors.New("still reading the API server's Service IP"), func(setErr func(error)) {
		known := false
		var fault retry.Fault
		for service, err := range stream.One(ctx) {
			ips := clusterIPs(service)
			switch {
			case err != nil:
				err = l.readFailed(&fault, "the Service default/kubernetes", err)
			case len(ips) == 0:
				err = errors.New("the Service default/kubernetes is missing or has no IP; the API server creates it")
				l.config.Logger.Warn("the API server's Service IP is not published", "error", err)
			default:
				fault = retry.Fault{}
				l.post(ctx, func() { l.reserveServiceIPs(ips) })
			}
			if !known {
				setErr(err)
			}
			known = known || err == nil
		}
	})
}

func (l *loop) reserveServiceIPs(ips []netip.Addr) {
	for _, ip := range ips {
		if !slices.Contains(l.cluster.serviceIPs, ip) {
			l.cluster.serviceIPs = append(l.cluster.serviceIPs, ip)
			l.wakeAll()
		}
	}
}

func clusterIPs(service *corev1.Service) (ips []netip.Addr) {
	if service == nil || service.Name != apiServerService || service.Namespace != corev1.NamespaceDefault {
		return nil
	}
	for _, text := range append([]string{service.Spec.ClusterIP}, service.Spec.ClusterIPs...) {
		if ip, err := netip.ParseAddr(text); err == nil {
			ips = append(ips, ip.Unmap())
		}
	}
	return ips
}

// traceAPIServer returns a context whose API calls tell the loop which certificate the server
// showed. A call reports that before its answer, so the names are known before any verdict.
func (l *loop) traceAPIServer(ctx context.Context) context.Context {
	var mu sync.Mutex
	var last *x509.Certificate
	return httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotConn: func(info httptrace.GotConnInfo) {
		conn, isTLS := info.Conn.(*tls.Conn)
		if !isTLS {
			return
		}
		mu.Lock()
		defer mu.Unlock()
		if chain := conn.ConnectionState().PeerCertificates; len(chain) > 0 && !chain[0].Equal(last) {
			last = chain[0]
			l.post(ctx, func() { l.reserveNamesOf(chain[0]) })
		}
	}})
}

func (l *loop) reserveNamesOf(cert *x509.Certificate) {
	known := len(l.cluster.apiServerNames)
	for _, name := range cert.DNSNames {
		l.cluster.apiServerNames[names.Address{DNS: strings.ToLower(strings.TrimSuffix(name, "."))}] = true
	}
	for _, raw := range cert.IPAddresses {
		ip, _ := netip.AddrFromSlice(raw)
		l.cluster.apiServerNames[names.Address{IP: ip.Unmap()}] = true
	}
	if len(l.cluster.apiServerNames) > known {
		l.wakeAll()
	}
}

// checkNotAPIServer keeps from a worker each address as which the API server verifies.
// It waits, because kubeadm labels a control-plane Node only after that has registered.
func checkNotAPIServer(cluster *inventory, node string, address names.Address) *verdict {
	_, domain, _ := strings.Cut(address.DNS, ".")
	if cluster.nodes[node].controlPlane || !cluster.apiServerNames[address] && !cluster.apiServerNames[names.Address{DNS: "*." + domain}] {
		return nil
	}
	return waiting(reservedName, address.String(), fmt.Sprintf(
		"%s is in the API server's certificate, so only a Node with the label %s may hold it", address, controlPlaneLabel))
}
