package csrobject_test

import (
	"bytes"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"slices"
	"strings"
	"testing"

	certv1 "k8s.io/api/certificates/v1"

	"github.com/certrotor/certrotor/internal/kube/csrobject"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

func derFor(name string) []byte {
	return testpki.Must(x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{DNSNames: []string{name}}, testpki.NewKey()))
}

func block(der []byte) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE REQUEST", Bytes: der})
}

func TestParseReadsTheFirstBlockAndChecksItsSignature(t *testing.T) {
	first := derFor("a.test")
	if got, err := csrobject.Parse(slices.Concat(block(first), block(derFor("b.test")))); err != nil || got.DNSNames[0] != "a.test" {
		t.Errorf("not the first request: %v", err)
	}
	for name, data := range map[string][]byte{
		"nothing":             nil,
		"DER":                 first,
		"another block first": slices.Concat(testpki.NewCA("ca").Cert, block(first)),
		"an edited name":      block(bytes.Replace(first, []byte("a.test"), []byte("b.test"), 1)),
	} {
		if _, err := csrobject.Parse(data); err == nil {
			t.Errorf("%s is accepted", name)
		}
	}
}

func TestUsagesKeepsTheKnownBesideAnUnknownOne(t *testing.T) {
	key, extended, err := csrobject.Usages([]certv1.KeyUsage{"signing", "serverAuth", "key encipherment", "client auth"})
	if err == nil || key != x509.KeyUsageDigitalSignature|x509.KeyUsageKeyEncipherment || !slices.Equal(extended, []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}) {
		t.Errorf("got %b, %v, %v", key, extended, err)
	}
}

// Nothing parses but a request that its key's holder signed.
func FuzzParse(f *testing.F) {
	f.Add(derFor("a.test"))
	f.Add(block(derFor("a.test")))
	f.Fuzz(func(t *testing.T, data []byte) {
		for _, input := range [][]byte{data, block(data)} {
			request, err := csrobject.Parse(input)
			if err != nil {
				continue
			}
			holder := &x509.Certificate{PublicKey: request.PublicKey}
			if err := holder.CheckSignature(request.SignatureAlgorithm, request.RawTBSCertificateRequest, request.Signature); err != nil {
				t.Error(err)
			}
		}
	})
}

func TestSignerNamesAreThoseThatTheAPITakes(t *testing.T) {
	long := strings.Repeat("a", 250)
	for name, want := range map[string]string{
		"example.com/a":                          "",
		"example.com/" + long + "." + long:       "",
		"kubernetes.io/legacy-unknown":           "the v1 API refuses",
		"example.com":                            "a domain and a path",
		long + ".com/a":                          "a domain and a path",
		"a.b/" + long + "." + long + "." + long:  "too long",
		strings.Repeat("abcd.", 51) + "com/path": "too long",
	} {
		if err := csrobject.CheckSignerName(name); (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", name, err, want)
		}
	}
}
