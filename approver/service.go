package approver

import (
	"context"
	"errors"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/certrotor/certrotor/internal/kube/listwatch"
)

const apiServerService = "kubernetes"

// followService learns the API server's Service IP. Once it is known, neither
// an error nor the loss of the Service holds up a verdict.
func (l *loop) followService(ctx context.Context) {
	stream := listwatch.Stream[*corev1.Service, *corev1.ServiceList]{API: l.config.Services, FieldSelector: listwatch.ByName(apiServerService)}
	l.startSource(ctx, errors.New("still reading the API server's Service IP"), func(setErr func(error)) {
		known := false
		for service, err := range stream.One(ctx) {
			ips := clusterIPs(service)
			switch {
			case err != nil:
				err = l.warnOfRead("the Service default/kubernetes", err)
			case len(ips) == 0:
				err = errors.New("the Service default/kubernetes is missing or has no IP; the API server creates it")
				l.config.Logger.Warn("the API server's Service IP is not published", "error", err)
			default:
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
