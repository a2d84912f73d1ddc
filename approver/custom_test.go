package approver

import (
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"encoding/pem"
	"fmt"
	"net"
	"net/url"
	"strings"
	"testing"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/certrotor/certrotor/internal/test/testpki"
)

// customSpec takes names as "KIND=VALUE", and a requester as "USER GROUP...".
func customSpec(requester string, asked ...string) certv1.CertificateSigningRequestSpec {
	var request x509.CertificateRequest
	words := strings.Fields(requester)
	spec := certv1.CertificateSigningRequestSpec{Username: words[0], Groups: words[1:], Usages: []certv1.KeyUsage{certv1.UsageServerAuth}}
	for _, name := range asked {
		switch kind, value, _ := strings.Cut(name, "="); kind {
		case "dns":
			request.DNSNames = append(request.DNSNames, value)
		case "ip":
			request.IPAddresses = append(request.IPAddresses, net.ParseIP(value))
		case "uri":
			request.URIs = append(request.URIs, testpki.Must(url.Parse(value)))
		case "email":
			request.EmailAddresses = append(request.EmailAddresses, value)
		case "cn":
			request.Subject.ExtraNames = append(request.Subject.ExtraNames, pkix.AttributeTypeAndValue{Type: asn1.ObjectIdentifier{2, 5, 4, 3}, Value: value})
		case "o":
			request.Subject.Organization = append(request.Subject.Organization, value)
		case "ou":
			request.Subject.OrganizationalUnit = []string{value}
		case "usage":
			spec.Usages = []certv1.KeyUsage{certv1.KeyUsage(value)}
		case "ca":
			request.ExtraExtensions = []pkix.Extension{{Id: asn1.ObjectIdentifier{2, 5, 29, 19}, Value: testpki.Must(asn1.Marshal(basicConstraints{true}))}}
		case "extension":
			request.ExtraExtensions = []pkix.Extension{{Id: asn1.ObjectIdentifier{1, 2, 3}, Value: []byte{5, 0}}}
		}
	}
	der := testpki.Must(x509.CreateCertificateRequest(rand.Reader, &request, testpki.NewKey()))
	spec.Request = pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE REQUEST", Bytes: der})
	return spec
}

func TestANameIsTiedToItsRequester(t *testing.T) {
	p := testpki.Must(newPolicy(Config{Reserved: []string{"10.0.0.3"}, Custom: &Custom{
		SignerName: "example.com/internal",
		DNSNames:   []string{`{node}(\.db\.test)?`, `.+.{namespace}.svc`, `{user}.users.test`, `\*\.{namespace}\.test`, `shared\.test for group:dbas`},
		IPs:        []string{"10.0.0.0/24", "10.9.0.0/24 for user:alice"},
		URIs:       []string{`spiffe://test/ns/{namespace}/sa/{serviceaccount}(/.*)?`}, CommonNames: []string{`{user}`, `.+ for user:bob`},
		Organizations: []string{`team-{namespace}`}, Usages: []certv1.KeyUsage{certv1.UsageIPsecTunnel},
	}}))
	cluster := newInventory()
	for name, ip := range map[string]string{"a": "10.0.0.1", "b": "10.0.0.2", "c.d": "10.5.0.1"} {
		cluster.put(name, summarize(&corev1.Node{Status: corev1.NodeStatus{Addresses: []corev1.NodeAddress{{Address: ip}}}}))
	}
	const a, shop, alice = "system:node:a system:nodes", "system:serviceaccount:shop:web system:serviceaccounts", "alice dbas"
	for _, test := range []struct {
		requester, names string
		want             reason
	}{
		{a, "dns=A.db.test ip=10.0.0.1", namesAllowed},
		{a, "dns=a.db.test cn=a.db.test", namesAllowed},
		{a, "dns=a usage=ipsec_tunnel", namesAllowed},
		{a, "dns=a cn=a", nameNotAllowed},
		{a, "dns=a dns=b.db.test", nameNotAllowed},
		{a, "dns=a.db.test.evil.test", nameNotAllowed},
		{a, "dns=a.db.test cn=b.db.test", nameNotAllowed},
		{a, "dns=a o=system:masters", nameNotAllowed},
		{a, "dns=a o=team-", nameNotAllowed},
		{a, "dns=shared.test", nameNotAllowed},
		{a, "ip=10.0.0.2", nameNotInStatus},
		{a, "ip=10.0.0.3", reservedName},
		{a, "ip=10.9.0.1", nameNotAllowed},
		{a, "dns=a ou=admins", wrongSubject},
		{a, "cn=root cn=system:node:a", wrongSubject},
		{a, "dns=a email=a@test", invalidName},
		{a, "", invalidName},
		{a, "dns=a ca=true", wrongExtension},
		{a, "dns=a extension=true", wrongExtension},
		{a, "dns=a usage=cert_sign", wrongUsages},
		{a, "dns=a usage=digital_signature", wrongUsages},
		{a, strings.Repeat("dns=a ", maxCustomNames+1), invalidName},
		{"system:node:a", "dns=a", nameNotAllowed},
		{"system:node:gone system:nodes", "dns=gone", nodeNotFound},
		{"system:node:c.d system:nodes", "dns=cxd", nameNotAllowed},
		{"system:node:c.d system:nodes", "ip=10.5.0.1", nameNotAllowed},
		{shop, "dns=web.shop.svc dns=*.shop.test uri=spiffe://test/ns/shop/sa/web o=team-shop", namesAllowed},
		{shop, "dns=web.bank.svc", nameNotAllowed},
		{shop, "dns=web.big-shop.svc", nameNotAllowed},
		{"ALICE", "dns=alice.users.test", nameNotAllowed},
		{shop, "dns=*.shop.svc", nameNotAllowed},
		{shop, "uri=spiffe://test/ns/shop/sa/other", nameNotAllowed},
		{shop, "uri=spiffe://test/ns/shop/sa/web/../admin", invalidName},
		{shop, "uri=spiffe://test/ns/shop/sa/web/%2e%2e/admin", invalidName},
		{shop, "ip=10.0.0.1", nameNotAllowed},
		{alice, "dns=shared.test ip=10.9.0.7 cn=alice", namesAllowed},
		{alice, "cn=Alice", nameNotAllowed},
		{"bob", "cn=postgres\x00.test", nameNotAllowed},
	} {
		names := strings.Fields(test.names)
		for i := range names {
			names[i] = strings.ReplaceAll(names[i], "_", " ")
		}
		if got := p.judge(p.inspectCustom(customSpec(test.requester, names...)), cluster, nil); got.reason != test.want {
			t.Errorf("%s asks for %.80s: got %s (%s), want %s", test.requester, test.names, got.reason, got.message, test.want)
		}
	}
}

func TestARuleThatAnyoneCouldUseIsRefused(t *testing.T) {
	for rule, want := range map[string]string{
		`db\.test`:                     "any requester",
		`{node}\.test|db\.test`:        "any requester",
		`({node}\.)?db\.test`:          "any requester",
		`({node}){0,2}db\.test`:        "any requester",
		`{serviceaccount}\.test`:       "any requester",
		`[{node}]`:                     "cannot stand",
		`{Node}\.{namespace}`:          "not a word",
		`{node}\.{namespace}`:          "both a node",
		`{node})|(.*`:                  "unexpected )",
		`{serviceaccount}-{namespace}`: "another's name",
		`.*{node}.*`:                   "another's name",
		`{node}(-db)?`:                 "another's name",
		`(www\.)?db-{node}.test`:       "<nil>",
		`db for dbas`:                  "for group:NAME",
		`db for user:a,user:b`:         "several requesters",
		`{node}\.a|{node}\.b`:          "<nil>",
		`\p{Ll}{2}\.{node}`:            "<nil>",
		`db\.test for group:Data Team`: "<nil>",
	} {
		if _, err := parseRules("--allow-dns", []string{rule}, true); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%s: got %v, want %s", rule, err, want)
		}
	}
}

type recordingIssuer struct {
	Issuer
	leaf     *x509.Certificate
	lifetime time.Duration
}

func (r *recordingIssuer) Issue(leaf *x509.Certificate, lifetime time.Duration) ([]byte, error) {
	r.leaf, r.lifetime = leaf, lifetime
	return nil, nil
}

func TestACertificateHasNoExtensionOfItsCSRAndABoundedLifetime(t *testing.T) {
	p, issuer, spec := policy{maxLifetime: time.Hour}, new(recordingIssuer), customSpec("alice", "cn=alice", "extension=true")
	for seconds, want := range map[*int32]time.Duration{nil: time.Hour, new(int32(600)): 10 * time.Minute, new(int32(7200)): time.Hour} {
		spec.ExpirationSeconds = seconds
		testpki.Must(p.issue(issuer, spec))
		if leaf := issuer.leaf; issuer.lifetime != want || len(leaf.ExtraExtensions) > 0 || leaf.IsCA || !leaf.BasicConstraintsValid || leaf.Subject.CommonName != "alice" {
			t.Errorf("for %v, want %v: %+v", issuer.lifetime, want, leaf)
		}
	}
}
