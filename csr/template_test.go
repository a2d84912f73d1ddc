package csr_test

import (
	"crypto/ed25519"
	"crypto/x509/pkix"
	"net"
	"net/url"
	"slices"
	"testing"

	certv1 "k8s.io/api/certificates/v1"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/names"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

func uris(text string) []*url.URL { return []*url.URL{testpki.Must(url.Parse(text))} }

func TestNormalizeGivesEachNameOnceInOneSpelling(t *testing.T) {
	template := csr.Template{
		Subject:        pkix.Name{CommonName: "a", Organization: []string{"y", "", "x", "y"}},
		DNSNames:       []string{"B.Test.", "", "*.A.test", "b.test"},
		IPAddresses:    []net.IP{net.ParseIP("2001:0DB8::0001"), nil, {10, 0, 0, 1}, net.ParseIP("::ffff:10.0.0.1")},
		URIs:           slices.Concat(uris("SPIFFE://mesh/a"), uris("spiffe://mesh/a"), []*url.URL{nil, {}}),
		EmailAddresses: []string{"Ops@A.Test", "", "Ops@a.test"},
	}
	clean := testpki.Must(template.Normalize())
	want := []string{"CN=a", "DNS:*.a.test", "DNS:b.test", "IP:10.0.0.1", "IP:2001:db8::1", "O=x", "O=y", "URI:spiffe://mesh/a", "email:Ops@a.test"}
	if got := clean.Names(); !slices.Equal(got, want) {
		t.Errorf("got %q", got)
	}
	if n := len(clean.Subject.Organization) + len(clean.DNSNames) + len(clean.IPAddresses) + len(clean.URIs) + len(clean.EmailAddresses); n != 8 {
		t.Errorf("%d entries are left: %+v", n, clean)
	}
	template.IPAddresses[0][15], template.URIs[0].Path = 2, "/b"
	if !slices.Equal(clean.Names(), want) || template.Subject.Organization[0] != "y" {
		t.Error("the copy shares memory with the original")
	}
}

func TestNormalizeRefusesWhatACertificateCannotHold(t *testing.T) {
	for name, template := range map[string]csr.Template{
		"nothing":           {DNSNames: []string{""}},
		"an IP as a name":   hosts("10.0.0.1"),
		"a zoned address":   hosts("fe80::1%eth0"),
		"a port":            hosts("a.test:443"),
		"an inner wildcard": hosts("a.*.test"),
		"not ASCII":         hosts("bücher.test"),
		"a short IP":        {IPAddresses: []net.IP{{10, 0, 1}}},
		"a relative URI":    {URIs: uris("a/b")},
		"a URI's final dot": {URIs: uris("spiffe://mesh./a")},
		"no mailbox":        {EmailAddresses: []string{"@a.test"}},
		"a broken subject":  {Subject: pkix.Name{CommonName: "\xff"}},
	} {
		if _, err := template.Normalize(); err == nil {
			t.Errorf("%s is accepted", name)
		}
	}
}

// A template that passes gets a certificate with exactly its names. Any other would be asked for without end.
func FuzzTemplate(f *testing.F) {
	f.Add("system:node:a", "system:nodes", "*.A.test.", []byte{10, 0, 0, 1}, "spiffe://mesh/a?b#c", "Ops@A.test")
	f.Add("a,b=c+d", " #é\x00", "a_b", []byte(net.ParseIP("::1")), "urn:uuid:1", `"a@b"@c`)
	f.Add("", "", "", []byte{}, "https://user@[::1]:443/%41", "")
	key := ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))
	spec := csr.Spec{SignerName: "example.com/any", Usages: []certv1.KeyUsage{certv1.UsageClientAuth}}
	cluster := fake.New(fake.Config{Decide: fake.ApproveAll})

	f.Fuzz(func(t *testing.T, commonName, organization, host string, ip []byte, uri, email string) {
		parsed, _ := url.Parse(uri)
		template, err := csr.Template{
			Subject:  pkix.Name{CommonName: commonName, Organization: []string{organization}},
			DNSNames: []string{host}, IPAddresses: []net.IP{ip}, URIs: []*url.URL{parsed}, EmailAddresses: []string{email},
		}.Normalize()
		if err != nil {
			return
		}
		if again, err := template.Normalize(); err != nil || !slices.Equal(again.Names(), template.Names()) {
			t.Fatalf("%q becomes %q: %v", template.Names(), again.Names(), err)
		}
		request := testpki.Must(csr.New(key, spec, template))
		defer func() { _ = cluster.Delete(request.Name()) }()
		pair, err := request.Obtain(t.Context(), cluster.CSRs(), nil)
		if err != nil {
			t.Fatalf("%q: %v", template.Names(), err)
		}
		if got := names.Of(pair.Leaf); !slices.Equal(got, template.Names()) {
			t.Fatalf("asked for %q, got %q", template.Names(), got)
		}
	})
}
