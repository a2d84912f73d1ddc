package names_test

import (
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"net"
	"net/url"
	"testing"

	"github.com/certrotor/certrotor/internal/names"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

// These spellings are on disk in every store.
func TestSetOfATemplateIsThatOfItsCertificate(t *testing.T) {
	var ofTemplate names.Set
	leaf := testpki.NewCA("ca").Leaf(func(c *x509.Certificate) {
		c.Subject = pkix.Name{
			CommonName: "system:node:a", Organization: []string{"y", "x, Inc"},
			ExtraNames: []pkix.AttributeTypeAndValue{{Type: asn1.ObjectIdentifier{1, 2, 3}, Value: "z"}},
		}
		c.DNSNames, c.IPAddresses = []string{"A.test", "a.test"}, []net.IP{net.ParseIP("10.0.0.1"), net.ParseIP("2001:DB8:0::1")}
		c.URIs, c.EmailAddresses = []*url.URL{{Scheme: "spiffe", Host: "mesh", RawQuery: "a=b"}}, []string{"Ops@A.test"}
		ofTemplate = names.Of(c)
	}).TLS.Leaf

	const alternative = "DNS:a.test, IP:10.0.0.1, IP:2001:db8::1, URI:spiffe://mesh?a=b, email:Ops@a.test"
	const subject = `1.2.3=#13017a, CN=system:node:a, O=x\, Inc, O=y`
	for _, set := range []names.Set{ofTemplate, names.Of(leaf)} {
		if got := set.Alternative().String(); got != alternative {
			t.Errorf("the alternative names are %s", got)
		}
		if got := set.Without(set.Alternative()).String(); got != subject {
			t.Errorf("the subject is %s", got)
		}
	}
}
