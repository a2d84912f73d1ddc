package fleet

import (
	"cmp"
	"context"
	"crypto/x509"
	"fmt"
	"net"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/certrotor/certrotor/internal/chain"
	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/kube/object"
	"github.com/certrotor/certrotor/internal/pemfile"
)

// A ClusterCertificate belongs to no node.
type ClusterCertificate struct {
	// Kind is "ca", "apiserver" or "caBundle".
	Kind string `json:"kind"`
	Name string `json:"name"`
	// NotAfter is zero if Problem says why it is unknown.
	NotAfter time.Time `json:"notAfter,omitzero"`
	Problem  string    `json:"problem,omitempty"`
	// Forbidden means that these credentials may not read it. That is no fault of the cluster.
	Forbidden bool `json:"forbidden,omitempty"`
}

// NeedsAttention is true if it ends soon, has ended, or could not be checked.
func (c ClusterCertificate) NeedsAttention() bool { return c.Problem != "" && !c.Forbidden }

func clusterCertificate(kind, name string, cert *x509.Certificate, endsSoon bool) ClusterCertificate {
	c := ClusterCertificate{Kind: kind, Name: printable(name), NotAfter: cert.NotAfter.UTC()}
	if time.Now().After(cert.NotAfter) {
		c.Problem = "it has expired"
	} else if endsSoon {
		c.Problem = "it ends soon"
	}
	return c
}

// unknown returns nothing for no error, and for a cluster that has no such API.
func unknown(kind, name string, err error) []ClusterCertificate {
	if err == nil || apierrors.IsNotFound(err) {
		return nil
	}
	return []ClusterCertificate{{Kind: kind, Name: name, Problem: printable("not checked: " + err.Error()), Forbidden: apierrors.IsForbidden(err)}}
}

// Cluster returns the cluster's CAs, the API server's certificate, and the caBundles that end soon.
// With probe it shakes hands with each API server, and not only with the one that answers the View.
func (v *View) Cluster(ctx context.Context, probe bool) []ClusterCertificate {
	ctx, cancel := context.WithTimeout(ctx, probeRound)
	defer cancel()
	return slices.Concat(v.clusterCAs(ctx), v.apiServers(ctx, probe), v.endingBundles(ctx))
}

// clusterCAs falls back on the kubeconfig's where the cluster publishes none.
func (v *View) clusterCAs(ctx context.Context) (all []ClusterCertificate) {
	for _, source := range [][3]string{{"cluster", "kube-root-ca.crt", "ca.crt"}, {"front proxy", "extension-apiserver-authentication", "requestheader-client-ca-file"}} {
		var bundle []byte
		err := kube.ConfigMaps().On(v.conn, metav1.NamespaceSystem).Stream(listwatch.ByName(source[1])).Each(ctx, func(object *corev1.ConfigMap) {
			bundle = []byte(object.Data[source[2]])
		})
		if bundle == nil && source[0] == "cluster" {
			bundle = v.conn.CAs()
		}
		contents, _ := pemfile.ParseBundle(bundle)
		cas := CAs(contents.Certificates).longestLived()
		for _, ca := range cas[:min(len(cas), maxCAs)] {
			all = append(all, clusterCertificate("ca", fmt.Sprintf("%s %s", source[0], KeyID(ca)), ca, chain.NearsItsEnd(ca)))
		}
		if len(cas) == 0 {
			all = append(all, unknown("ca", source[0], err)...)
		}
	}
	return all
}

func (v *View) apiServers(ctx context.Context, probe bool) (all []ClusterCertificate) {
	add := func(name string, served []*x509.Certificate, err error) {
		if all = append(all, unknown("apiserver", name, err)...); len(served) > 0 {
			// A renewal is due with a tenth of the lifetime left, at the latest.
			leaf := served[0]
			all = append(all, clusterCertificate("apiserver", name, leaf, time.Until(leaf.NotAfter) < leaf.NotAfter.Sub(leaf.NotBefore)/10))
		}
	}
	var addresses []string
	if probe {
		err := object.Partial("discovery.k8s.io", "v1", "EndpointSlice").On(v.conn, metav1.NamespaceDefault).Stream(listwatch.ByName("kubernetes")).Each(ctx, func(slice *object.Object) {
			for _, endpoint := range slice.Endpoints {
				if len(endpoint.Addresses) > 0 && len(slice.Ports) > 0 {
					addresses = append(addresses, net.JoinHostPort(endpoint.Addresses[0], fmt.Sprint(slice.Ports[0].Port)))
				}
			}
		})
		add("the others", nil, err)
	}
	for _, address := range slices.Compact(slices.Sorted(slices.Values(addresses))) {
		served, err := chain.Served(ctx, address)
		add(printable(address), served, err)
	}
	if len(addresses) == 0 {
		served, err := v.conn.Served(ctx)
		add(strings.TrimPrefix(v.conn.RESTConfig().Host, "https://"), served, err)
	}
	return all
}

func (v *View) endingBundles(ctx context.Context) (all []ClusterCertificate) {
	for _, kind := range object.WithCABundles() {
		err := kind.On(v.conn, "").Stream("").Each(ctx, func(o *object.Object) {
			var first *x509.Certificate
			for _, bundle := range o.CABundles() {
				contents, _ := pemfile.ParseBundle(bundle)
				if last := chain.LastToEnd(contents.Certificates); last != nil && (first == nil || last.NotAfter.Before(first.NotAfter)) {
					first = last
				}
			}
			name := kind.Kind + " " + o.Name
			if first != nil && !slices.ContainsFunc(all, func(c ClusterCertificate) bool { return c.Name == name }) {
				all = append(all, clusterCertificate("caBundle", name, first, true))
			}
		})
		all = append(all, unknown("caBundle", kind.Kind, err)...)
	}
	return all
}

// UnverifiedKubelets counts those that an API server with --kubelet-certificate-authority might refuse. It needs a probe.
func UnverifiedKubelets(findings []Finding) (count int) {
	for _, f := range findings {
		if served := cmp.Or(f.Probed, new(Certificate)); f.needsProbe() && (!served.NamesAddress || time.Now().After(served.NotAfter)) {
			count++
		}
	}
	return count
}
