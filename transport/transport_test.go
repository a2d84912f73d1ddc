package transport_test

import (
	"crypto"
	"crypto/tls"
	"io"
	"net/http"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"k8s.io/client-go/rest"

	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/teststream"
	"github.com/certrotor/certrotor/transport"
)

type source struct {
	atomic.Pointer[tls.Certificate]
}

func (s *source) Current() *tls.Certificate { return s.Load() }

// rotate returns the serial number of a new certificate, whose key can only sign.
func (s *source) rotate(ca testpki.Pair) string {
	pair := ca.Leaf().TLS
	pair.PrivateKey = struct{ crypto.Signer }{pair.PrivateKey.(crypto.Signer)}
	s.Store(pair)
	return pair.Leaf.SerialNumber.String()
}

func get(config *rest.Config) string {
	response, err := testpki.Must(rest.HTTPClientFor(config)).Get(config.Host)
	if err != nil {
		return err.Error()
	}
	defer func() { _ = response.Body.Close() }()
	return strings.TrimSpace(string(testpki.Must(io.ReadAll(response.Body))))
}

func TestEachRequestHasTheCurrentCertificateAndNoOtherCredential(t *testing.T) {
	ca, certs, wrapped := testpki.NewCA("ca"), new(source), 0
	other := ca.Leaf()
	config := testpki.Must(transport.RESTConfig(certs, &rest.Config{
		Host: teststream.Serve(t, ca.Leaf().TLS).URL, BearerToken: "other", QPS: 7,
		TLSClientConfig: rest.TLSClientConfig{CAData: ca.Cert, CertData: other.Cert, KeyData: other.Key},
		WrapTransport:   func(next http.RoundTripper) http.RoundTripper { wrapped++; return next },
	}))
	if got := get(config); got != "none" || config.QPS != 7 || wrapped != 1 {
		t.Errorf("with no certificate the server saw %q; QPS %v, wrapped %d times", got, config.QPS, wrapped)
	}
	for range 3 {
		if want, got := certs.rotate(ca), get(config); got != want {
			t.Errorf("the server saw %q, want %s", got, want)
		}
	}
}

func TestStreamsAcrossARotation(t *testing.T) {
	ca, certs := testpki.NewCA("ca"), new(source)
	base := &rest.Config{Host: teststream.Serve(t, ca.Leaf().TLS).URL, TLSClientConfig: rest.TLSClientConfig{CAData: ca.Cert}}
	for name, open := range teststream.Clients(t, testpki.Must(transport.RESTConfig(certs, base))) {
		first, running := certs.rotate(ca), open()
		if got := running(); got != first {
			t.Fatalf("%s: the server saw %q, want %s", name, got, first)
		}
		if second, got := certs.rotate(ca), open()(); got != second {
			t.Errorf("%s: after a rotation the server saw %q, want %s", name, got, second)
		}
		if got := running(); got != first {
			t.Errorf("%s: the running stream gave %q, want %s", name, got, first)
		}
	}
}

func TestTheServerIsVerifiedAgainstTheCAFile(t *testing.T) {
	ca, certs, file := testpki.NewCA("ca"), new(source), filepath.Join(t.TempDir(), "ca.crt")
	want := certs.rotate(ca)
	testfiles.Write(file, testpki.NewCA("other").Cert)
	config := testpki.Must(transport.RESTConfig(certs, &rest.Config{Host: teststream.Serve(t, ca.Leaf().TLS).URL, TLSClientConfig: rest.TLSClientConfig{CAFile: file}}))
	for name, open := range teststream.Clients(t, config) {
		if got := open()(); !strings.Contains(got, "unknown authority") {
			t.Errorf("%s to an unknown server: %s", name, got)
		}
	}
	if got := get(config); !strings.Contains(got, "unknown authority") {
		t.Errorf("a request to an unknown server: %s", got)
	}
	testfiles.Write(file, ca.Cert)
	if got := get(config); got != want {
		t.Errorf("with the right CA: %s", got)
	}
}

func TestABadBaseIsRefused(t *testing.T) {
	for want, base := range map[string]*rest.Config{
		"Transport of its own": {Host: "https://localhost", Transport: http.DefaultTransport},
		"missing":              {Host: "https://localhost", TLSClientConfig: rest.TLSClientConfig{CAFile: "missing"}},
	} {
		if _, err := transport.RESTConfig(new(source), base); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
