package csr_test

import (
	"crypto/ed25519"
	"crypto/x509/pkix"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	certv1 "k8s.io/api/certificates/v1"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

func serving() csr.Spec { return csr.Spec{SignerName: certv1.KubeletServingSignerName} }

func hosts(names ...string) csr.Template {
	return csr.Template{Subject: pkix.Name{CommonName: "system:node:node-1", Organization: []string{"system:nodes"}}, DNSNames: names}
}

func TestNameFollowsFromTheKeyAndWhatIsAskedFor(t *testing.T) {
	key := ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))
	name := func(spec csr.Spec, template csr.Template) string {
		return testpki.Must(csr.New(key, spec, template)).Name()
	}
	// A new release must find the request that an old one left pending.
	const want = "certrotor-node-1-2804c93f0405c666"
	spelledOut := csr.Spec{SignerName: serving().SignerName, Usages: []certv1.KeyUsage{"server auth", "key encipherment", "digital signature"}}
	for _, got := range []string{name(serving(), hosts("a.test", "b.test")), name(spelledOut, hosts("B.test.", "a.test"))} {
		if got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
	others := []string{
		testpki.Must(csr.New(testpki.NewKey(), serving(), hosts("a.test", "b.test"))).Name(),
		name(serving(), hosts("a.test")),
		name(csr.Spec{SignerName: serving().SignerName, Lifetime: time.Hour}, hosts("a.test", "b.test")),
		name(csr.Spec{SignerName: serving().SignerName, Usages: []certv1.KeyUsage{"client auth"}}, hosts("a.test", "b.test")),
		name(csr.Spec{SignerName: "example.com/a", Usages: spelledOut.Usages}, hosts("a.test", "b.test")),
	}
	if i := slices.Index(others, want); i >= 0 {
		t.Errorf("difference %d does not change the name", i)
	}
}

func TestNameIsSafeWhateverTheSubject(t *testing.T) {
	for _, subject := range []string{"", "$(reboot); `x`", "../Über uns", strings.Repeat("é-long", 100)} {
		request := testpki.Must(csr.New(testpki.NewKey(), serving(), csr.Template{Subject: pkix.Name{CommonName: subject}, DNSNames: []string{"a.test"}}))
		if !regexp.MustCompile(`^certrotor(-[a-z0-9]+)+$`).MatchString(request.Name()) || len(request.Name()) > 100 {
			t.Errorf("%q gives %q", subject, request.Name())
		}
	}
}

func TestSpecsThatTheAPIWouldRefuse(t *testing.T) {
	usages := []certv1.KeyUsage{certv1.UsageServerAuth}
	for _, test := range []struct {
		spec csr.Spec
		want string
	}{
		{csr.Spec{}, "signer name"},
		{csr.Spec{SignerName: "kubelet-serving"}, "signer name"},
		{csr.Spec{SignerName: "local/a", Usages: usages}, "signer name"},
		{csr.Spec{SignerName: "example.com/a/b", Usages: usages}, "signer name"},
		{csr.Spec{SignerName: "Example.com/a", Usages: usages}, "lower case"},
		{csr.Spec{SignerName: "example.com/a"}, "no default usage"},
		{csr.Spec{SignerName: "example.com/a", Usages: []certv1.KeyUsage{"serverAuth"}}, `"serverAuth" is unknown`},
		{csr.Spec{SignerName: "example.com/a", Usages: usages, Lifetime: 599 * time.Second}, "10 minutes"},
		{csr.Spec{SignerName: "example.com/a", Usages: usages, Lifetime: 70 * 365 * 24 * time.Hour}, "68 years"},
	} {
		if _, err := csr.New(testpki.NewKey(), test.spec, hosts("a.test")); err == nil || !strings.Contains(err.Error(), test.want) {
			t.Errorf("%+v: got %v, want an error with %q", test.spec, err, test.want)
		}
	}
}
