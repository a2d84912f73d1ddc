package pin

import (
	"crypto/x509"
	"encoding/pem"
	"strings"
	"time"

	certv1 "k8s.io/api/certificates/v1"
)

// Issued returns the holder and the expiry of the kubelet client certificate in a request, if it has one.
func Issued(request *certv1.CertificateSigningRequest) (host string, expires time.Time, ok bool) {
	block, _ := pem.Decode(request.Status.Certificate)
	if block == nil || request.Spec.SignerName != certv1.KubeAPIServerClientKubeletSignerName {
		return "", time.Time{}, false
	}
	leaf, err := x509.ParseCertificate(block.Bytes)
	if err != nil {
		return "", time.Time{}, false
	}
	host, ok = strings.CutPrefix(leaf.Subject.CommonName, "system:node:")
	return host, leaf.NotAfter, ok
}
