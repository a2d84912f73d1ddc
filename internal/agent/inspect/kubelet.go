package inspect

import (
	"context"
	"slices"

	certv1 "k8s.io/api/certificates/v1"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/agent/kubelet"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/node"
	"github.com/certrotor/certrotor/store"
)

// WithKubelet completes the findings of a folder that a kubelet keeps. A kubelet
// stores no pending request, so the serving certificate's Diagnose searches for one.
// If that certificate is missing, it gets a finding, which may stay [Finding.Unconfirmed].
func WithKubelet(dir string, findings []Finding) []Finding {
	named := func(prefix string) int {
		return slices.IndexFunc(findings, func(f Finding) bool { return f.Name == prefix })
	}
	client, serving := named(node.ClientPrefix), named(node.ServingPrefix)
	if client < 0 || findings[client].commonName == "" {
		return findings
	}
	// An agent may keep the client certificate, and leave the other to the kubelet.
	rotatesServing := kubelet.Using(dir).RotatesServing
	if !rotatesServing && (!findings[client].foreign || findings[client].agentRuns()) {
		return findings
	}
	if serving < 0 {
		files := store.Config{Dir: dir, Prefix: node.ServingPrefix}
		missing := Finding{Name: files.Prefix, File: files.CurrentPath(), unconfirmed: !rotatesServing}
		missing.flag(Invalid, "there is no certificate, so kubectl logs and kubectl exec fail on this node")
		serving, findings = len(findings), append(findings, missing)
	}
	if f := findings[serving]; !f.agentRuns() && f.Pending == nil {
		findings[serving].kubeletUser = findings[client].commonName
	}
	return findings
}

// Unconfirmed is true for a missing serving certificate that the kubelet may not
// want: neither its settings nor a request of its say so.
func (f Finding) Unconfirmed() bool { return f.unconfirmed && f.Pending == nil }

// findKubeletRequest returns the kubelet's newest serving request, or nil if that has been answered.
func (f *Finding) findKubeletRequest(ctx context.Context, requests csr.Client) (*certv1.CertificateSigningRequest, error) {
	var newest *certv1.CertificateSigningRequest
	stream := listwatch.Stream[*certv1.CertificateSigningRequest, *certv1.CertificateSigningRequestList]{
		API: requests, FieldSelector: "spec.signerName=" + certv1.KubeletServingSignerName,
	}
	err := stream.Each(ctx, func(request *certv1.CertificateSigningRequest) {
		if request.Spec.Username == f.kubeletUser && (newest == nil || newest.CreationTimestamp.Before(&request.CreationTimestamp)) {
			newest = request
		}
	})
	if err != nil || newest == nil || len(newest.Status.Certificate) > 0 {
		return nil, err
	}
	return newest, nil
}
