package kube

import (
	certv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
)

// CSRs describes CertificateSigningRequests.
func CSRs() Type[*certv1.CertificateSigningRequest, *certv1.CertificateSigningRequestList] {
	return Type[*certv1.CertificateSigningRequest, *certv1.CertificateSigningRequestList]{
		Resource: certv1.SchemeGroupVersion.WithResource("certificatesigningrequests"),
		Kind:     "CertificateSigningRequest",
		New:      func() *certv1.CertificateSigningRequest { return new(certv1.CertificateSigningRequest) },
		NewList:  func() *certv1.CertificateSigningRequestList { return new(certv1.CertificateSigningRequestList) },
	}
}

// Nodes describes Nodes.
func Nodes() Type[*corev1.Node, *corev1.NodeList] {
	return Type[*corev1.Node, *corev1.NodeList]{
		Resource: corev1.SchemeGroupVersion.WithResource("nodes"),
		Kind:     "Node",
		New:      func() *corev1.Node { return new(corev1.Node) },
		NewList:  func() *corev1.NodeList { return new(corev1.NodeList) },
	}
}
