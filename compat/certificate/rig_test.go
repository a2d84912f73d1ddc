package certificate_test

import (
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/go-logr/logr"
	certv1 "k8s.io/api/certificates/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"
	peer "k8s.io/client-go/util/certificate"
	"k8s.io/klog/v2"

	"github.com/certrotor/certrotor/compat/certificate"
	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
)

// A library is this package or client-go's, behind this package's types.
type library struct {
	newManager   func(*certificate.Config) (certificate.Manager, error)
	newFileStore func(prefix, certDir, keyDir, certFile, keyFile string) (certificate.FileStore, error)
	empty        error
}

var libraries = map[string]library{
	"certrotor": {certificate.NewManager, certificate.NewFileStore, new(certificate.NoCertKeyError)},
	"client-go": {
		func(c *certificate.Config) (certificate.Manager, error) {
			return peer.NewManager(&peer.Config{
				ClientsetFn: c.ClientsetFn, Template: c.Template, GetTemplate: c.GetTemplate, SignerName: c.SignerName,
				RequestedCertificateLifetime: c.RequestedCertificateLifetime, Usages: c.Usages, GetUsages: c.GetUsages,
				CertificateStore: c.CertificateStore, BootstrapCertificatePEM: c.BootstrapCertificatePEM, BootstrapKeyPEM: c.BootstrapKeyPEM,
				CertificateRotation: c.CertificateRotation, CertificateRenewFailure: c.CertificateRenewFailure, Name: c.Name, Ctx: c.Ctx,
			})
		},
		func(prefix, certDir, keyDir, certFile, keyFile string) (certificate.FileStore, error) {
			return peer.NewFileStore(prefix, certDir, keyDir, certFile, keyFile)
		},
		new(peer.NoCertKeyError),
	},
}

// A program uses one library against a fake cluster. It is its own Store and metrics.
type program struct {
	library
	certificate.Config
	certificate.Manager
	t       *testing.T
	cluster *fake.Cluster
	log     testrun.Log

	mu     sync.Mutex
	stored testpki.Pair
	// credentials are the common names that ClientsetFn got.
	credentials []string
	ages        []float64
	failures    int
}

func newProgram(t *testing.T, lib library) *program {
	p := &program{library: lib, t: t, cluster: fake.New(fake.Config{Decide: fake.ApproveAll})}
	server := p.cluster.Serve(nil)
	t.Cleanup(server.Close)
	api := testpki.Must(clientcmd.RESTConfigFromKubeConfig(server.AdminKubeconfig()))
	api.Dial, api.QPS = server.Dial, -1
	p.Config = certificate.Config{
		SignerName: "example.com/agents", Template: template("a.test"), GetUsages: certificate.DefaultKubeletClientGetUsages,
		CertificateStore: ownStore{p}, CertificateRotation: p, CertificateRenewFailure: p,
		Ctx: new(klog.NewContext(t.Context(), logr.FromSlogHandler(p.log.Logger().Handler()))),
		ClientsetFn: func(current *tls.Certificate) (kubernetes.Interface, error) {
			p.locked(func() { p.credentials = slices.Compact(append(p.credentials, commonName(current))) })
			return kubernetes.NewForConfig(api)
		},
	}
	return p
}

func template(host string) *x509.CertificateRequest {
	return &x509.CertificateRequest{Subject: pkix.Name{CommonName: "agent", Organization: []string{"agents"}}, DNSNames: []string{host}}
}

func commonName(pair *tls.Certificate) string {
	if pair == nil {
		return "none"
	}
	return pair.Leaf.Subject.CommonName
}

func (p *program) locked(use func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	use()
}

func (p *program) Observe(age float64) { p.locked(func() { p.ages = append(p.ages, age) }) }
func (p *program) Inc()                { p.locked(func() { p.failures++ }) }

func (p *program) open() *program {
	p.Manager = testpki.Must(p.newManager(&p.Config))
	p.t.Cleanup(p.Stop)
	return p
}

func (p *program) await(what string, done func() bool) {
	p.t.Helper()
	testrun.Await(p.t, what, func() (is bool) { p.locked(func() { is = done() }); return is })
}

func (p *program) awaitCertificate(host string) {
	p.t.Helper()
	testrun.Await(p.t, "a certificate for "+host, func() bool { c := p.Current(); return c != nil && c.Leaf.VerifyHostname(host) == nil })
}

// requestsAtRest waits longer than either library takes to look at its template.
func (p *program) requestsAtRest() []*certv1.CertificateSigningRequest {
	time.Sleep(1500 * time.Millisecond)
	return p.cluster.Requests()
}

func (p *program) want(what string, got, want string) {
	p.t.Helper()
	if got != want {
		p.t.Errorf("%s: got %s, want %s", what, got, want)
	}
}

func (p *program) wantCredentials(want ...string) {
	p.t.Helper()
	p.locked(func() { p.want("ClientsetFn's certificates", fmt.Sprint(p.credentials), fmt.Sprint(want)) })
}

type ownStore struct{ *program }

func (s ownStore) Current() (*tls.Certificate, error) {
	var stored testpki.Pair
	s.locked(func() { stored = s.stored })
	if stored.Cert == nil {
		return nil, s.empty
	}
	pair, err := tls.X509KeyPair(stored.Cert, stored.Key)
	return &pair, err
}

func (s ownStore) Update(cert, key []byte) (*tls.Certificate, error) {
	s.locked(func() { s.stored = testpki.Pair{Cert: cert, Key: key} })
	return s.Current()
}
