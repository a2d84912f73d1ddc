// Package csrobject reads the parts of a CertificateSigningRequest object.
package csrobject

import (
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/certrotor/certrotor/internal/names"
)

// Parse returns the PKCS #10 request in spec.request, with its signature checked.
// It reads the first block, as the API server and the signers do.
func Parse(request []byte) (*x509.CertificateRequest, error) {
	block, _ := pem.Decode(request)
	if block == nil || block.Type != "CERTIFICATE REQUEST" {
		return nil, errors.New("not a CERTIFICATE REQUEST block")
	}
	parsed, err := x509.ParseCertificateRequest(block.Bytes)
	if err != nil {
		return nil, err
	}
	return parsed, parsed.CheckSignature()
}

// CheckSignerName reports why the API server would refuse a request to this signer.
func CheckSignerName(name string) error {
	const maxLength = 571
	domain, path, _ := strings.Cut(name, "/")
	isBadPart := func(part string) bool { return len(validation.IsDNS1123Subdomain(part)) > 0 }
	isBadLabel := func(label string) bool { return len(validation.IsDNS1123Label(label)) > 0 }
	labels := strings.Split(domain, ".")
	switch {
	case name == "kubernetes.io/legacy-unknown":
		return fmt.Errorf("the v1 API refuses the signer %q; name the one that is to sign, such as %s", name, certv1.KubeAPIServerClientSignerName)
	case len(labels) < 2 || slices.ContainsFunc(labels, isBadLabel) || slices.ContainsFunc(strings.Split(path, "."), isBadPart):
		return fmt.Errorf("signer name %q is not a domain and a path in lower case, such as %s", name, certv1.KubeletServingSignerName)
	case len(domain) > validation.DNS1123SubdomainMaxLength || len(name) > maxLength:
		return fmt.Errorf("signer name %.40q is too long: the API takes %d characters, of which 253 for the domain", name, maxLength)
	}
	return nil
}

// IsSignerName reports whether the API server takes name.
func IsSignerName(name string) bool { return CheckSignerName(name) == nil }

// Condition returns the request's condition of this kind, or nil.
func Condition(request *certv1.CertificateSigningRequest, kind certv1.RequestConditionType) *certv1.CertificateSigningRequestCondition {
	i := slices.IndexFunc(request.Status.Conditions, func(c certv1.CertificateSigningRequestCondition) bool { return c.Type == kind })
	if i < 0 {
		return nil
	}
	return &request.Status.Conditions[i]
}

// IsDecided reports whether a request is approved, denied or failed.
func IsDecided(request *certv1.CertificateSigningRequest) bool {
	return slices.ContainsFunc(request.Status.Conditions, func(c certv1.CertificateSigningRequestCondition) bool {
		return c.Type == certv1.CertificateApproved || c.Type == certv1.CertificateDenied || c.Type == certv1.CertificateFailed
	})
}

// AwaitsSigner reports whether a request is approved, and has no certificate or failure yet.
func AwaitsSigner(request *certv1.CertificateSigningRequest) bool {
	return Condition(request, certv1.CertificateApproved) != nil && Condition(request, certv1.CertificateFailed) == nil && len(request.Status.Certificate) == 0
}

// Usages returns the X.509 form of the usages that it knows, and an error for one that it does not.
func Usages(usages []certv1.KeyUsage) (key x509.KeyUsage, extended []x509.ExtKeyUsage, err error) {
	keyUsages := map[certv1.KeyUsage]x509.KeyUsage{
		certv1.UsageSigning: x509.KeyUsageDigitalSignature, certv1.UsageDigitalSignature: x509.KeyUsageDigitalSignature,
		certv1.UsageContentCommitment: x509.KeyUsageContentCommitment, certv1.UsageKeyEncipherment: x509.KeyUsageKeyEncipherment,
		certv1.UsageKeyAgreement: x509.KeyUsageKeyAgreement, certv1.UsageDataEncipherment: x509.KeyUsageDataEncipherment,
		certv1.UsageCertSign: x509.KeyUsageCertSign, certv1.UsageCRLSign: x509.KeyUsageCRLSign,
		certv1.UsageEncipherOnly: x509.KeyUsageEncipherOnly, certv1.UsageDecipherOnly: x509.KeyUsageDecipherOnly,
	}
	extendedUsages := map[certv1.KeyUsage]x509.ExtKeyUsage{
		certv1.UsageAny: x509.ExtKeyUsageAny, certv1.UsageServerAuth: x509.ExtKeyUsageServerAuth,
		certv1.UsageClientAuth: x509.ExtKeyUsageClientAuth, certv1.UsageCodeSigning: x509.ExtKeyUsageCodeSigning,
		certv1.UsageEmailProtection: x509.ExtKeyUsageEmailProtection, certv1.UsageSMIME: x509.ExtKeyUsageEmailProtection,
		certv1.UsageIPsecEndSystem: x509.ExtKeyUsageIPSECEndSystem, certv1.UsageIPsecTunnel: x509.ExtKeyUsageIPSECTunnel,
		certv1.UsageIPsecUser: x509.ExtKeyUsageIPSECUser, certv1.UsageTimestamping: x509.ExtKeyUsageTimeStamping,
		certv1.UsageOCSPSigning: x509.ExtKeyUsageOCSPSigning, certv1.UsageMicrosoftSGC: x509.ExtKeyUsageMicrosoftServerGatedCrypto,
		certv1.UsageNetscapeSGC: x509.ExtKeyUsageNetscapeServerGatedCrypto,
	}
	for _, usage := range usages {
		if bit, ok := keyUsages[usage]; ok {
			key |= bit
		} else if purpose, ok := extendedUsages[usage]; ok {
			extended = append(extended, purpose)
		} else {
			err = fmt.Errorf("usage %q is unknown; use one of the API's, such as %q or %q", usage, certv1.UsageServerAuth, certv1.UsageClientAuth)
		}
	}
	return key, extended, err
}

// WrongLifetime is the reason of a denial whose message has a [LifetimeAdvice].
const WrongLifetime = "WrongLifetime"

// Agents of every release read these words in a denial, so they must not change.
const lifetimeLimit = "expirationSeconds of at most "

// LifetimeAdvice tells a requester the longest lifetime that it may ask for.
func LifetimeAdvice(limit time.Duration) string {
	return fmt.Sprint("ask for an ", lifetimeLimit, min(int64(limit/time.Second), math.MaxInt32))
}

// LifetimeLimit returns the limit that a denial names, or zero.
func LifetimeLimit(reason, message string) time.Duration {
	var seconds int32
	if _, rest, found := strings.Cut(message, lifetimeLimit); found && reason == WrongLifetime {
		_, _ = fmt.Sscanf(rest, "%d", &seconds)
	}
	return time.Duration(seconds) * time.Second
}

// RawName starts an entry in a template's names that stands for a raw subject or
// an extra extension. It tells one template from another, and is in no certificate.
const RawName = "DER:"

// SubjectNode returns the node that a CSR's subject names, or "". It does not check the signature.
func SubjectNode(request *certv1.CertificateSigningRequest) string {
	if block, _ := pem.Decode(request.Spec.Request); block != nil {
		if parsed, err := x509.ParseCertificateRequest(block.Bytes); err == nil {
			return names.NodeOf(parsed.Subject)
		}
	}
	return ""
}
