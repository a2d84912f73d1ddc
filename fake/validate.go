package fake

import (
	"crypto/x509"
	"errors"
	"slices"
	"strings"

	certv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/certrotor/certrotor/internal/kube/csrobject"
)

func invalid(name, path, detail string) error {
	return apierrors.NewInvalid(certv1.SchemeGroupVersion.WithKind("CertificateSigningRequest").GroupKind(), name,
		field.ErrorList{field.Invalid(field.NewPath(path), field.OmitValueType{}, detail)})
}

// validateRequest is the API server's check of a new request.
func validateRequest(request *certv1.CertificateSigningRequest) error {
	spec := request.Spec
	_, err := csrobject.Parse(spec.Request)
	switch {
	case request.Name == "":
		return invalid("", "metadata.name", "name or generateName is required")
	case err != nil:
		return invalid(request.Name, "spec.request", err.Error())
	case !csrobject.IsSignerName(spec.SignerName):
		return invalid(request.Name, "spec.signerName", "must be a domain and a path, such as example.com/signer")
	case len(spec.Usages) == 0:
		return invalid(request.Name, "spec.usages", "usages are required")
	case spec.ExpirationSeconds != nil && *spec.ExpirationSeconds < 600:
		return invalid(request.Name, "spec.expirationSeconds", "must be at least 600")
	}
	return nil
}

// validateConditions is the API server's check of a change to a request's conditions.
func validateConditions(before, after *certv1.CertificateSigningRequest) error {
	for _, kind := range []certv1.RequestConditionType{certv1.CertificateApproved, certv1.CertificateDenied, certv1.CertificateFailed} {
		if csrobject.Condition(before, kind) != nil && csrobject.Condition(after, kind) == nil {
			return invalid(before.Name, "status.conditions", "a verdict cannot be removed")
		}
	}
	for i, condition := range after.Status.Conditions {
		if csrobject.Condition(after, condition.Type) != &after.Status.Conditions[i] {
			return invalid(before.Name, "status.conditions", "a condition cannot stand twice")
		}
		if condition.Status != corev1.ConditionTrue {
			return invalid(before.Name, "status.conditions", "the status must be True")
		}
	}
	if csrobject.Condition(after, certv1.CertificateApproved) != nil && csrobject.Condition(after, certv1.CertificateDenied) != nil {
		return invalid(before.Name, "status.conditions", "Approved and Denied exclude each other")
	}
	return nil
}

// validateForSigner is the check that the built-in kubelet signers make after approval.
func validateForSigner(spec certv1.CertificateSigningRequestSpec, request *x509.CertificateRequest) error {
	hasHost := len(request.DNSNames)+len(request.IPAddresses) > 0
	purpose := certv1.UsageClientAuth
	switch spec.SignerName {
	case certv1.KubeletServingSignerName:
		purpose = certv1.UsageServerAuth
	case certv1.KubeAPIServerClientKubeletSignerName:
	default:
		return nil
	}
	usages := slices.DeleteFunc(slices.Clone(spec.Usages), func(u certv1.KeyUsage) bool { return u == certv1.UsageKeyEncipherment })
	switch {
	case !strings.HasPrefix(request.Subject.CommonName, "system:node:") || !slices.Equal(request.Subject.Organization, []string{"system:nodes"}):
		return errors.New("the subject is not a node's")
	case len(request.EmailAddresses)+len(request.URIs) > 0 || hasHost != (purpose == certv1.UsageServerAuth):
		return errors.New("the subject alternative names do not fit the signer")
	case len(usages) != 2 || !slices.Contains(usages, purpose) || !slices.Contains(usages, certv1.UsageDigitalSignature):
		return errors.New("the usages do not fit the signer")
	}
	return nil
}
