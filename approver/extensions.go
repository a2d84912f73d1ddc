package approver

import (
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"slices"

	certv1 "k8s.io/api/certificates/v1"
)

const (
	oidExtensionRequest = "1.2.840.113549.1.9.14"
	oidSubjectKeyID     = "2.5.29.14"
	oidKeyUsage         = "2.5.29.15"
	oidSubjectAltName   = "2.5.29.17"
	oidBasicConstraints = "2.5.29.19"
	oidExtendedKeyUsage = "2.5.29.37"
	oidServerAuth       = "1.3.6.1.5.5.7.3.1"
	oidClientAuth       = "1.3.6.1.5.5.7.3.2"
)

// checkExtensions denies whatever goes beyond the purpose. The built-in signer
// copies no extension, but another signer may, and may read what crypto/x509 skips.
func checkExtensions(request *x509.CertificateRequest, purpose certv1.KeyUsage) *verdict {
	if !hasOnlyExtensionRequest(request) {
		return denial(wrongExtension, "the request has an attribute besides one list of extensions, such as a challenge password; leave it out")
	}
	for _, extension := range request.Extensions {
		if fault := checkExtension(extension, purpose); fault != nil {
			return fault
		}
	}
	return nil
}

func checkExtension(extension pkix.Extension, purpose certv1.KeyUsage) *verdict {
	purposeID := oidServerAuth
	if purpose == certv1.UsageClientAuth {
		purposeID = oidClientAuth
	}
	switch id := extension.Id.String(); id {
	case oidSubjectKeyID:
	case oidSubjectAltName:
		if purpose == certv1.UsageClientAuth {
			return denial(invalidName, "a node's client certificate has no names besides its subject; leave them out")
		}
		if list, ok := decode[[]asn1.RawValue](extension.Value); !ok || slices.ContainsFunc(list, isNeitherDNSNorIP) {
			return denial(invalidName, "the request has an email address, a URI or another kind of name; ask only for DNS names and IPs")
		}
	case oidBasicConstraints:
		if constraints, ok := decode[basicConstraints](extension.Value); !ok || constraints.IsCA {
			return denial(wrongExtension, "the request is for a CA certificate; leave out its basic constraints")
		}
	case oidKeyUsage:
		if bits, ok := decode[asn1.BitString](extension.Value); !ok || exceedsTLS(bits) {
			return denial(wrongUsages, "the key usage extension may hold only digital signature and key encipherment")
		}
	case oidExtendedKeyUsage:
		if usages, ok := decode[[]asn1.ObjectIdentifier](extension.Value); !ok || len(usages) != 1 || usages[0].String() != purposeID {
			return denial(wrongUsages, "the extended key usage extension may hold only "+string(purpose))
		}
	default:
		return denial(wrongExtension, "the request has the extension "+quote(id)+"; leave it out")
	}
	return nil
}

type basicConstraints struct {
	IsCA bool `asn1:"optional"`
}

// requestInfo is the CertificationRequestInfo of RFC 2986.
type requestInfo struct {
	Version      int
	Subject, Key asn1.RawValue
	Attributes   []struct {
		ID     asn1.ObjectIdentifier
		Values []asn1.RawValue `asn1:"set"`
	} `asn1:"tag:0"`
}

// hasOnlyExtensionRequest reports whether request.Extensions is all that the attributes hold.
func hasOnlyExtensionRequest(request *x509.CertificateRequest) bool {
	info, ok := decode[requestInfo](request.RawTBSCertificateRequest)
	if !ok || len(info.Attributes) == 0 {
		return ok
	}
	first := info.Attributes[0]
	return len(info.Attributes) == 1 && first.ID.String() == oidExtensionRequest && len(first.Values) == 1
}

func isNeitherDNSNorIP(name asn1.RawValue) bool {
	const dnsTag, ipTag = 2, 7
	return name.Class != asn1.ClassContextSpecific || name.IsCompound || name.Tag != dnsTag && name.Tag != ipTag
}

func exceedsTLS(usages asn1.BitString) bool {
	const digitalSignature, keyEncipherment = 0, 2
	for bit := range usages.BitLength {
		if usages.At(bit) == 1 && bit != digitalSignature && bit != keyEncipherment {
			return true
		}
	}
	return false
}

func decode[T basicConstraints | requestInfo | asn1.BitString | []asn1.RawValue | []asn1.ObjectIdentifier](der []byte) (value T, ok bool) {
	rest, err := asn1.Unmarshal(der, &value)
	return value, err == nil && len(rest) == 0
}
