package approver

import (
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

	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/names"
	"github.com/certrotor/certrotor/internal/retry"
)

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
