package approver

import (
	"cmp"
	"crypto/x509"
	"slices"
	"strings"

	certv1 "k8s.io/api/certificates/v1"

	"github.com/certrotor/certrotor/internal/names"
)

func (p *policy) inspectServing(spec certv1.CertificateSigningRequestSpec) claim {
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
