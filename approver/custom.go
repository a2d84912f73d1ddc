package approver

import (
	"cmp"
	"context"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"path"
	"slices"
	"strings"
	"time"
	"unicode"

	certv1 "k8s.io/api/certificates/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/certrotor/certrotor/internal/kube/csrobject"
	"github.com/certrotor/certrotor/internal/names"
)

// Custom has an [Approver] decide the CSRs of a signer of your own. It allows nothing but what a rule allows.
//
// A rule is a regular expression for a whole name, tied to the requester by a word:
// {node} for a node, {namespace} and {serviceaccount} for a service account, and {user} for anyone.
// A rule may end in " for user:NAME" or " for group:NAME", which limits it to those requesters.
// It must end so unless each name that it matches has {node}, {namespace} or {user}, set off by separators.
// A dot without a count is a dot.
type Custom struct {
	SignerName string
	// A DNS name matches in any letter case. A wildcard takes a rule with \* in it.
	// A common name needs no rule if it has a dot, and is one of the CSR's DNS names.
	DNSNames, URIs, CommonNames, Organizations []string
	// IPs has ranges in place of expressions. A range for nobody in particular gives each node the IPs that its Node alone lists.
	IPs []string
	// Usages are allowed besides server auth, client auth, digital signature and key encipherment.
	Usages []certv1.KeyUsage

	// Issuer, if set, signs what is approved, and Statuses writes the result. [Config.MaxLifetime] is then
	// required, and cuts a certificate short. A CSR that someone else approves against the rules is marked Failed.
	Issuer   Issuer
	Statuses StatusClient
}

// An Issuer holds a CA. Package signer has one.
type Issuer interface {
	// Issue returns the PEM chain of a leaf with template's names, usages and PublicKey. It is called from
	// many goroutines at once. An error that wraps [ErrConstrained] denies the CSR; any other is tried again.
	Issue(template *x509.Certificate, lifetime time.Duration) ([]byte, error)
	// Ready says why nothing can be issued now, or returns nil.
	Ready() error
	// Changed returns a channel that is closed when Ready may next differ.
	Changed() <-chan struct{}
}

// ErrConstrained means that the CA's own constraints forbid a certificate.
var ErrConstrained = errors.New("the CA may not issue this certificate")

// StatusClient is satisfied by a clientset's CertificatesV1().CertificateSigningRequests().
type StatusClient interface {
	UpdateStatus(context.Context, *certv1.CertificateSigningRequest, metav1.UpdateOptions) (*certv1.CertificateSigningRequest, error)
}

// maxCustomNames bounds the work on one CSR.
const maxCustomNames = 100

// A customPolicy is a [Custom] that has been checked.
type customPolicy struct {
	dnsNames, uris, commonNames, organizations rules
	ranges                                     []rangeRule
	usages                                     []certv1.KeyUsage
	issues                                     bool
}

func newCustomPolicy(config Config) (*customPolicy, error) {
	c := config.Custom
	p := &customPolicy{issues: c.Issuer != nil, usages: append([]certv1.KeyUsage{
		certv1.UsageServerAuth, certv1.UsageClientAuth, certv1.UsageDigitalSignature, certv1.UsageKeyEncipherment,
	}, c.Usages...)}
	domain, _, _ := strings.Cut(c.SignerName, "/")
	keyUsage, purposes, usageErr := csrobject.Usages(c.Usages)
	switch {
	case strings.HasSuffix("."+domain, ".kubernetes.io"):
		return nil, fmt.Errorf("%q is one of Kubernetes' own signers; name one of yours, such as example.com/internal", c.SignerName)
	case config.Hosts != nil || config.Resolver != nil || len(config.AllowCIDRs)+len(config.AllowDNS) > 0:
		return nil, errors.New("with a custom signer, Hosts, Resolver, AllowCIDRs and AllowDNS have no meaning")
	case p.issues && (c.Statuses == nil || config.MaxLifetime <= 0):
		return nil, errors.New("an approver with an Issuer needs Statuses and a MaxLifetime")
	case len(c.DNSNames)+len(c.IPs)+len(c.URIs)+len(c.CommonNames) == 0:
		return nil, errors.New("no name is allowed; give at least one --allow-dns, --allow-cidr, --allow-uri or --allow-common-name")
	case keyUsage&(x509.KeyUsageCertSign|x509.KeyUsageCRLSign) != 0 || slices.Contains(purposes, x509.ExtKeyUsageAny) || slices.Contains(purposes, x509.ExtKeyUsageOCSPSigning):
		return nil, errors.New("the usages any, cert sign, crl sign and ocsp signing speak for a CA, and cannot be allowed")
	}
	var errs [5]error
	p.dnsNames, errs[0] = parseRules("--allow-dns", c.DNSNames, true)
	p.uris, errs[1] = parseRules("--allow-uri", c.URIs, false)
	p.commonNames, errs[2] = parseRules("--allow-common-name", c.CommonNames, false)
	p.organizations, errs[3] = parseRules("--allow-organization", c.Organizations, false)
	p.ranges, errs[4] = parseRangeRules(c.IPs)
	return p, cmp.Or(csrobject.CheckSignerName(c.SignerName), usageErr, cmp.Or(errs[:]...))
}

// inspectCustom gives a CSR a node if a node has filed it, and the addresses that its Node must list.
func (p *policy) inspectCustom(spec certv1.CertificateSigningRequestSpec) parsedCSR {
	who := requesterOf(spec)
	c := parsedCSR{node: who.node}
	request, fault := parseRequest(spec.Request)
	if c.fault = cmp.Or(fault, p.custom.checkUsages(spec.Usages)); c.fault != nil {
		return c
	}
	if c.fault = p.custom.checkShape(request, spec.Usages); c.fault == nil && !p.custom.issues {
		c.fault = p.checkLifetime(who.node, spec.ExpirationSeconds)
	}
	if c.fault == nil {
		c.addresses, c.fault = p.checkCustomNames(request, who)
	}
	return c
}

func (p *customPolicy) checkUsages(usages []certv1.KeyUsage) *verdict {
	for _, usage := range usages {
		if !slices.Contains(p.usages, usage) {
			return denial(wrongUsages, "the usage "+quote(string(usage))+" is not allowed; if it is needed, add it with --allow-usage")
		}
	}
	if _, purposes, _ := csrobject.Usages(usages); len(purposes) == 0 {
		return denial(wrongUsages, "the CSR names no purpose, so its certificate would serve for all; ask for server auth or client auth")
	}
	return nil
}

// checkShape makes sure that the fields which crypto/x509 has parsed are all that a signer would copy.
func (p *customPolicy) checkShape(request *x509.CertificateRequest, usages []certv1.KeyUsage) *verdict {
	subject := request.Subject
	switch alternatives := len(request.DNSNames) + len(request.IPAddresses) + len(request.URIs); {
	case len(subject.Names) != len(subject.Organization)+min(len(subject.CommonName), 1):
		return denial(wrongSubject, "the subject may hold only organizations and one common name")
	case alternatives == 0 && subject.CommonName == "":
		return denial(invalidName, "the CSR has no name")
	case alternatives+len(subject.Names) > maxCustomNames:
		return denial(invalidName, fmt.Sprint("the CSR has more than ", maxCustomNames, " names"))
	case !p.issues && !hasOnlyExtensionRequest(request):
		return checkExtensions(request, "")
	}
	for _, extension := range request.Extensions {
		if fault := p.checkExtension(extension, usages); fault != nil {
			return fault
		}
	}
	return nil
}

func (p *customPolicy) checkExtension(extension pkix.Extension, usages []certv1.KeyUsage) *verdict {
	switch id := extension.Id.String(); {
	case id == oidSubjectAltName:
		const uriTag = 6
		if list, ok := decode[[]asn1.RawValue](extension.Value); !ok || slices.ContainsFunc(list, func(name asn1.RawValue) bool {
			return isNeitherDNSNorIP(name) && (name.Class != asn1.ClassContextSpecific || name.IsCompound || name.Tag != uriTag)
		}) {
			return denial(invalidName, "the CSR has an email address or another kind of name; ask only for DNS names, IPs and URIs")
		}
	case p.issues && id != oidBasicConstraints: // Our own certificates copy no extension.
	case id == oidExtendedKeyUsage:
		usageOf := map[string]certv1.KeyUsage{oidServerAuth: certv1.UsageServerAuth, oidClientAuth: certv1.UsageClientAuth}
		if list, ok := decode[[]asn1.ObjectIdentifier](extension.Value); !ok || slices.ContainsFunc(list, func(id asn1.ObjectIdentifier) bool {
			return !slices.Contains(usages, usageOf[id.String()])
		}) {
			return denial(wrongUsages, "the extended key usage extension goes beyond spec.usages; leave it out")
		}
	default:
		return checkExtension(extension, "")
	}
	return nil
}

// checkCustomNames returns the IPs that are allowed only if the requester's Node lists them.
func (p *policy) checkCustomNames(request *x509.CertificateRequest, who requester) (ofNode []names.Address, fault *verdict) {
	notAllowed := func(name, flag string) *verdict {
		return denial(nameNotAllowed, fmt.Sprintf("no rule gives %s to %s; if it is theirs, add one with %s", quote(name), quote(who.user), flag))
	}
	var addresses []names.Address
	dnsNames := p.custom.dnsNames.compile(who)
	for _, text := range request.DNSNames {
		host, err := names.HostName(strings.TrimPrefix(text, "*."))
		if err != nil || strings.HasSuffix(text, ".") {
			return nil, denial(invalidName, quote(text)+" is not a valid DNS name; correct it, or ask for an IP as an IP")
		} else if !dnsNames.match(text) {
			return nil, notAllowed(text, "--allow-dns")
		}
		addresses = append(addresses, names.Address{DNS: host})
	}
	for _, ip := range request.IPAddresses {
		address, err := names.ParseAddress(ip.String())
		if err != nil {
			return nil, denial(invalidName, ip.String()+" is not the address of one host; leave it out")
		}
		switch allowed, ifListed := p.custom.allowsIP(who, address.IP); {
		case ifListed:
			ofNode = append(ofNode, address)
		case !allowed:
			return nil, notAllowed(ip.String(), "--allow-cidr")
		}
		addresses = append(addresses, address)
	}
	if i := slices.IndexFunc(addresses, func(a names.Address) bool { return slices.Contains(p.reserved, a) }); i >= 0 {
		return nil, denial(reservedName, addresses[i].String()+" is reserved with --reserve, so nobody may hold it")
	}
	uris := p.custom.uris.compile(who)
	for _, uri := range request.URIs {
		if !isPlainURI(uri) {
			return nil, denial(invalidName, quote(uri.Redacted())+" is not a plain URI; leave out a user, a query, escapes and dot segments")
		} else if !uris.match(uri.String()) {
			return nil, notAllowed(uri.String(), "--allow-uri")
		}
	}
	organizations := p.custom.organizations.compile(who)
	for _, name := range request.Subject.Organization {
		if !organizations.match(name) {
			return nil, notAllowed(name, "--allow-organization")
		}
	}
	// A name without a dot could be a user's, such as a node that calls itself postgres.
	name := request.Subject.CommonName
	if isHost := strings.Contains(name, ".") && slices.Contains(request.DNSNames, name); name != "" && !isHost && !p.custom.commonNames.compile(who).match(name) {
		return nil, notAllowed(name, "--allow-common-name")
	}
	return ofNode, nil
}

func (p *customPolicy) allowsIP(who requester, ip netip.Addr) (allowed, ifListed bool) {
	for _, r := range p.ranges {
		if r.prefix.Contains(ip) && r.holder != (holder{}) && r.includes(who) {
			return true, false
		}
		ifListed = ifListed || r.prefix.Contains(ip) && r.holder == holder{} && who.node != ""
	}
	return ifListed, ifListed
}

// isPlainURI refuses what a server could read as another URI than the one that a rule has matched.
func isPlainURI(uri *url.URL) bool {
	return uri.IsAbs() && !strings.ContainsFunc(uri.String(), func(r rune) bool { return strings.ContainsRune(`%?#@\ `, r) || r >= unicode.MaxASCII }) &&
		(uri.Path == "" || path.Clean(uri.Path) == uri.Path)
}

// judgeCustom wants a node's Node to exist, and to list its IPs.
func judgeCustom(c parsedCSR, cluster *inventory) *verdict {
	if c.node != "" {
		if fault := checkOwnership(cluster, c.node, c.addresses...); fault != nil {
			return fault
		}
	}
	return approval(namesAllowed, "a rule gives each name to the requester")
}

// issue builds the certificate for a CSR that has passed [policy.inspectCustom], from the fields that were checked.
func (p *policy) issue(issuer Issuer, spec certv1.CertificateSigningRequestSpec) ([]byte, error) {
	request, err := csrobject.Parse(spec.Request)
	if err != nil {
		return nil, err
	}
	leaf := &x509.Certificate{
		Subject:  pkix.Name{CommonName: request.Subject.CommonName, Organization: request.Subject.Organization},
		DNSNames: request.DNSNames, IPAddresses: request.IPAddresses, URIs: request.URIs, PublicKey: request.PublicKey, BasicConstraintsValid: true,
	}
	leaf.KeyUsage, leaf.ExtKeyUsage, _ = csrobject.Usages(spec.Usages)
	lifetime := p.maxLifetime
	if spec.ExpirationSeconds != nil {
		lifetime = min(lifetime, time.Duration(*spec.ExpirationSeconds)*time.Second)
	}
	return issuer.Issue(leaf, lifetime)
}
