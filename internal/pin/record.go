package pin

import (
	"cmp"
	"crypto/sha256"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	certv1 "k8s.io/api/certificates/v1"

	"github.com/certrotor/certrotor/internal/names"
)

// The annotations of a pin that hold its [Record].
const (
	ExpiresAnnotation = "certrotor.io/certificate-expires"
	LatestAnnotation  = "certrotor.io/latest-certificate"
	CloneAnnotation   = "certrotor.io/clone-seen"
)

// CredentialID is the key of the user's extra field in which an API server of 1.32 or later names a client certificate.
const CredentialID = "authentication.kubernetes.io/credential-id"

// A Record is what approvers have seen of a host's client certificates. Any field may be zero.
type Record struct {
	// CertificateExpires is the latest expiry.
	CertificateExpires time.Time
	Latest             Certificate
	// CloneSeen is when a superseded certificate last renewed.
	CloneSeen time.Time
}

// A Certificate is a host's client certificate, with its place among the others.
type Certificate struct {
	// ID is the value of [CredentialID].
	ID string
	// Requested is its CSR's creation, to the second. That CSR's resourceVersion breaks a tie.
	Requested       time.Time
	resourceVersion uint64
}

func (c Certificate) compare(other Certificate) int {
	return cmp.Or(c.Requested.Compare(other.Requested), cmp.Compare(c.resourceVersion, other.resourceVersion))
}

// Merge takes the later of each field.
func (r Record) Merge(other Record) Record {
	return Record{
		CertificateExpires: slices.MaxFunc([]time.Time{r.CertificateExpires, other.CertificateExpires}, time.Time.Compare),
		Latest:             slices.MaxFunc([]Certificate{r.Latest, other.Latest}, Certificate.compare),
		CloneSeen:          slices.MaxFunc([]time.Time{r.CloneSeen, other.CloneSeen}, time.Time.Compare),
	}
}

// Annotations returns the fields that are set.
func (r Record) Annotations() map[string]string {
	all := map[string]string{}
	for key, at := range map[string]time.Time{ExpiresAnnotation: r.CertificateExpires, CloneAnnotation: r.CloneSeen} {
		if !at.IsZero() {
			all[key] = at.UTC().Format(time.RFC3339)
		}
	}
	if c := r.Latest; c.ID != "" {
		all[LatestAnnotation] = fmt.Sprint(c.ID, " ", c.Requested.Unix(), " ", c.resourceVersion)
	}
	return all
}

func readRecord(annotations map[string]string) (r Record) {
	r.CertificateExpires, _ = time.Parse(time.RFC3339, annotations[ExpiresAnnotation])
	r.CloneSeen, _ = time.Parse(time.RFC3339, annotations[CloneAnnotation])
	var c Certificate
	var requested int64
	if _, err := fmt.Sscan(annotations[LatestAnnotation], &c.ID, &requested, &c.resourceVersion); err == nil {
		c.Requested = time.Unix(requested, 0)
		r.Latest = c
	}
	return r
}

// An Issuance is a kubelet client certificate in a CSR.
type Issuance struct {
	Certificate
	Host, CSR string
	Expires   time.Time
	// Parent is the ID of the certificate that filed the CSR, or empty.
	Parent string
}

// Issued returns the kubelet client certificate in a CSR, if it has one.
func Issued(request *certv1.CertificateSigningRequest) (issued Issuance, ok bool) {
	block, _ := pem.Decode(request.Status.Certificate)
	if block == nil || request.Spec.SignerName != certv1.KubeAPIServerClientKubeletSignerName {
		return issued, false
	}
	leaf, err := x509.ParseCertificate(block.Bytes)
	if err != nil {
		return issued, false
	}
	issued.ID, issued.Requested = fmt.Sprintf("X509SHA256=%x", sha256.Sum256(leaf.Raw)), request.CreationTimestamp.Time
	issued.resourceVersion, _ = strconv.ParseUint(request.ResourceVersion, 10, 64)
	issued.CSR, issued.Expires, issued.Parent = request.Name, leaf.NotAfter, Presented(request)
	issued.Host, ok = strings.CutPrefix(leaf.Subject.CommonName, names.NodeUser)
	return issued, ok
}

// Presented returns the ID of the client certificate that filed a CSR, or "".
func Presented(request *certv1.CertificateSigningRequest) string {
	if ids := request.Spec.Extra[CredentialID]; len(ids) == 1 && strings.HasPrefix(ids[0], "X509SHA256=") {
		return ids[0]
	}
	return ""
}
