package approver

import (
	"bytes"
	"cmp"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/rsa"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"encoding/pem"
	"fmt"
	"slices"
	"strings"
	"time"

	certv1 "k8s.io/api/certificates/v1"

	"github.com/certrotor/certrotor/internal/kube/csrobject"
	"github.com/certrotor/certrotor/internal/names"
)

const (
	nodesGroup  = "system:nodes"
	maxNodeName = 253
)

// A parsedCSR is what a CSR asks for. It has a fault if no state of the cluster can justify it.
type parsedCSR struct {
	node  string
	fault *verdict
	// addresses are those that the node must own. A sound CSR for a node's client certificate has a host instead.
	addresses []names.Address
	host      *parsedHost
}

// inspect applies the rules that need the request alone.
func (p *policy) inspect(object *certv1.CertificateSigningRequest) parsedCSR {
	if p.custom != nil {
		return p.inspectCustom(object.Spec)
	}
	if object.Spec.SignerName == certv1.KubeAPIServerClientKubeletSignerName {
		return p.inspectClient(object)
	}
	return p.inspectServing(object.Spec)
}

func checkSubject(request *x509.CertificateRequest) *verdict {
	if subject := request.Subject; !slices.Equal(subject.Organization, []string{nodesGroup}) || len(subject.Names) != 2 {
		return denial(wrongSubject, "the subject must hold O=system:nodes, one CN and nothing else")
	}
	return nil
}

func checkUsages(usages []certv1.KeyUsage, purpose certv1.KeyUsage) *verdict {
	rule := "; ask for digital signature and " + string(purpose) + ", and at most key encipherment besides"
	required := []certv1.KeyUsage{certv1.UsageDigitalSignature, purpose}
	for _, usage := range usages {
		if usage != certv1.UsageKeyEncipherment && !slices.Contains(required, usage) {
			return denial(wrongUsages, "the usage "+quote(string(usage))+" is not allowed"+rule)
		}
	}
	for _, usage := range required {
		if !slices.Contains(usages, usage) {
			return denial(wrongUsages, "the usage "+quote(string(usage))+" is missing"+rule)
		}
	}
	return nil
}

func (p *policy) checkLifetime(node string, seconds *int32) *verdict {
	if seconds == nil && p.mayOmitLifetime.has(node) {
		return nil
	} else if seconds == nil {
		return denial(wrongLifetime, "the CSR names no lifetime, so the signer would choose one; "+
			csrobject.LifetimeAdvice(p.maxLifetime)+", or name a kubelet in --max-lifetime-exempt")
	}
	if lifetime := time.Duration(*seconds) * time.Second; lifetime < minLifetime || lifetime > p.maxLifetime {
		return denial(wrongLifetime, fmt.Sprintf("the CSR is for %v; %s, or change --max-lifetime", lifetime, csrobject.LifetimeAdvice(p.maxLifetime)))
	}
	return nil
}

func (p *policy) inspectServing(spec certv1.CertificateSigningRequestSpec) parsedCSR {
	node := requesterOf(spec).node
	if node == "" {
		return parsedCSR{fault: denial(wrongRequester, "the requester "+quote(spec.Username)+
			" is not a node; ask as system:node:NAME in the group system:nodes, with the node's client certificate")}
	}
	request, fault := parseRequest(spec.Request)
	if fault != nil {
		return parsedCSR{node: node, fault: fault}
	}
	addresses, nameFault := requestedAddresses(request)
	return parsedCSR{node: node, addresses: addresses, fault: cmp.Or(
		checkRequester(request, spec.Username),
		checkSubject(request),
		checkUsages(spec.Usages, certv1.UsageServerAuth),
		p.checkLifetime(node, spec.ExpirationSeconds),
		checkExtensions(request, certv1.UsageServerAuth),
		nameFault,
		p.checkAllowed(node, addresses...),
	)}
}

func checkRequester(request *x509.CertificateRequest, user string) *verdict {
	if name := request.Subject.CommonName; name != user {
		return denial(wrongRequester, "the requester "+quote(user)+" asks for the common name "+quote(name)+"; a node may ask only for itself")
	}
	return nil
}

func requestedAddresses(request *x509.CertificateRequest) ([]names.Address, *verdict) {
	var addresses []names.Address
	for _, text := range request.DNSNames {
		name, err := names.HostName(text)
		switch {
		case strings.Contains(text, "*"):
			return nil, denial(invalidName, quote(text)+" is a wildcard; ask for each name of the node")
		case err != nil:
			return nil, denial(invalidName, quote(text)+" is not a valid DNS name; correct it, or ask for an IP as an IP")
		}
		addresses = append(addresses, names.Address{DNS: name})
	}
	for _, ip := range request.IPAddresses {
		address, err := names.ParseAddress(ip.String())
		if err != nil {
			return nil, denial(invalidName, ip.String()+" is not the address of one host; leave it out")
		}
		addresses = append(addresses, address)
	}
	if len(addresses) == 0 {
		return nil, denial(invalidName, "the request has no DNS name and no IP; ask for the addresses in the Node's status")
	}
	return addresses, nil
}

const (
	minRSABits = 2048
	// Go's TLS clients, the API server among them, refuse a larger key.
	maxRSABits   = 8192
	minCurveBits = 256
)

// parseRequest returns a request with a sound key, which that key has signed.
func parseRequest(text []byte) (*x509.CertificateRequest, *verdict) {
	block, _ := pem.Decode(text)
	// Of several blocks, a signer might read another than the one that was judged.
	if block == nil || block.Type != "CERTIFICATE REQUEST" || bytes.Count(text, []byte("-----BEGIN")) != 1 {
		return nil, denial(malformedRequest, "spec.request must hold exactly one PEM block, a CERTIFICATE REQUEST")
	}
	request, err := x509.ParseCertificateRequest(block.Bytes)
	if err != nil {
		return nil, denial(malformedRequest, "spec.request is not a PKCS #10 request: "+quote(err.Error()))
	}
	if fault := checkKey(request); fault != nil {
		return nil, fault
	}
	return request, checkSignature(request)
}

func checkKey(request *x509.CertificateRequest) *verdict {
	kind := "of an unsupported kind"
	switch key := request.PublicKey.(type) {
	case ed25519.PublicKey:
		return nil
	case *ecdsa.PublicKey:
		if key.Params().BitSize >= minCurveBits {
			return nil
		}
		kind = "ECDSA " + key.Params().Name
	case *rsa.PublicKey:
		if bits := key.N.BitLen(); minRSABits <= bits && bits <= maxRSABits {
			return nil
		}
		kind = fmt.Sprint("RSA-", key.N.BitLen())
	}
	return denial(weakKey, fmt.Sprintf("the key is %s; use ECDSA P-256 or stronger, Ed25519, or RSA of %d to %d bits",
		kind, minRSABits, maxRSABits))
}

func checkSignature(request *x509.CertificateRequest) *verdict {
	switch algorithm := request.SignatureAlgorithm; {
	case algorithm == x509.SHA1WithRSA || algorithm == x509.ECDSAWithSHA1 || algorithm == x509.MD5WithRSA:
		return denial(badSignature, "the request is signed with "+algorithm.String()+"; sign it with SHA-256 or stronger")
	case request.CheckSignature() != nil:
		return denial(badSignature, "the signature does not verify; sign the request with the key that it names")
	}
	return nil
}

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
