package approver

import (
	"cmp"
	"crypto/x509"
	"fmt"
	"slices"
	"strings"
	"time"

	certv1 "k8s.io/api/certificates/v1"

	"github.com/certrotor/certrotor/internal/names"
)

const (
	nodeUserPrefix = "system:node:"
	nodesGroup     = "system:nodes"
	maxNodeName    = 253
)

// A claim is what a request asks for. It has a fault if no state of the cluster can justify it.
type claim struct {
	node      string
	addresses []names.Address
	fault     *verdict
}

// inspect applies the rules that need the request alone.
func (p *policy) inspect(spec certv1.CertificateSigningRequestSpec) claim {
	node, isNode := strings.CutPrefix(spec.Username, nodeUserPrefix)
	if !isNode || node == "" || len(node) > maxNodeName || !slices.Contains(spec.Groups, nodesGroup) {
		return claim{fault: denial(wrongRequester, "the requester "+quote(spec.Username)+
			" is not a node; ask as system:node:NAME in the group system:nodes, with the node's client certificate")}
	}
	request, fault := parseRequest(spec.Request)
	if fault != nil {
		return claim{node: node, fault: fault}
	}
	addresses, nameFault := requestedAddresses(request)
	return claim{node: node, addresses: addresses, fault: cmp.Or(
		checkSubject(request, spec.Username),
		checkUsages(spec.Usages),
		p.checkLifetime(spec.ExpirationSeconds),
		checkExtensions(request),
		nameFault,
		p.checkAllowed(node, addresses...),
	)}
}

func checkSubject(request *x509.CertificateRequest, user string) *verdict {
	switch subject := request.Subject; {
	case subject.CommonName != user:
		return denial(wrongRequester, "the requester "+quote(user)+" asks for the common name "+quote(subject.CommonName)+
			"; a node may ask only for itself")
	case !slices.Equal(subject.Organization, []string{nodesGroup}) || len(subject.Names) != 2:
		return denial(wrongSubject, "the subject must hold O=system:nodes, one CN and nothing else")
	}
	return nil
}

func checkUsages(usages []certv1.KeyUsage) *verdict {
	const rule = "; ask for digital signature and server auth, and at most key encipherment besides"
	required := []certv1.KeyUsage{certv1.UsageDigitalSignature, certv1.UsageServerAuth}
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

func (p *policy) checkLifetime(seconds *int32) *verdict {
	if seconds == nil {
		return nil
	}
	if lifetime := time.Duration(*seconds) * time.Second; lifetime < minLifetime || lifetime > p.maxLifetime {
		return denial(wrongLifetime, fmt.Sprintf("the request is for %v; ask for %v to %v, or change --max-lifetime",
			lifetime, minLifetime, p.maxLifetime))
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
