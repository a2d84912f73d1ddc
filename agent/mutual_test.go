package agent_test

import (
	"crypto/tls"
	"errors"
	"net"
	"slices"
	"testing"

	certv1 "k8s.io/api/certificates/v1"

	"github.com/certrotor/certrotor/agent"
	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
	"github.com/certrotor/certrotor/reload"
	"github.com/certrotor/certrotor/transport"
	"github.com/certrotor/certrotor/trust"
)

var _ transport.Source = agent.Source{}

// A service is the program of Example_mutualTLS.
type service struct {
	*agent.Agent
	config agent.Config
	stop   func()
}

func newService(t *testing.T, server *fake.Server) *service {
	config := server.RESTConfig()
	config.Insecure, config.CAData = true, nil // The fake's own certificate changes with its signer's.
	credentials := agent.Static{Config: config}
	s := &service{config: agent.Config{
		Dir: t.TempDir(), Logger: new(testrun.Log).Logger(),
		Certificates: []agent.Certificate{{
			Name: "shop", Credentials: credentials, Template: csr.Template{DNSNames: []string{"shop.test"}},
			Spec: csr.Spec{SignerName: "example.com/internal", Usages: []certv1.KeyUsage{certv1.UsageServerAuth, certv1.UsageClientAuth}},
		}},
		Trust: []agent.Trust{{Name: "peers", Credentials: credentials, Config: trust.Config{Sources: []trust.Source{"configmap:ns/cas/ca.crt"}}}},
	}}
	s.start(t)
	return s
}

func (s *service) start(t *testing.T) {
	s.Agent = testpki.Must(agent.New(s.config))
	s.stop = testrun.Start(t, s.Run)
}

func (s *service) call(other *service) error {
	listener := testpki.Must(tls.Listen("tcp", "127.0.0.1:0", reload.ServerConfig(other.Source("shop"), other.Pool("peers"))))
	defer func() { _ = listener.Close() }()
	served := make(chan error)
	go func() {
		conn := testpki.Must(listener.Accept())
		served <- errors.Join(conn.(*tls.Conn).Handshake(), conn.Close())
	}()
	raw := testpki.Must(net.Dial("tcp", listener.Addr().String()))
	defer func() { _ = raw.Close() }()
	return errors.Join(tls.Client(raw, reload.ClientConfig(s.Source("shop"), s.Pool("peers"), "shop.test")).Handshake(), <-served)
}

func TestMutualTLSFollowsCertificatesAndCAs(t *testing.T) {
	cluster := fake.New(fake.Config{Decide: fake.ApproveAll})
	server := cluster.Serve(nil)
	t.Cleanup(server.Close)
	publish := func(bundle []byte) { cluster.SetConfigMap("ns", "cas", map[string]string{"ca.crt": string(bundle)}) }
	publish(cluster.CABundle())
	a, b := newService(t, server), newService(t, server)
	testrun.Await(t, "both to be ready", func() bool { return a.Ready() == nil && b.Ready() == nil })
	testpki.Must(0, errors.Join(a.call(b), b.call(a)))

	// One is off while the old CA leaves the bundle.
	b.stop()
	next := cluster.AddCA()
	cluster.SwitchCA()
	cluster.Configure(fake.Config{})
	publish(next)
	b.start(t)
	testrun.Await(t, "both to ask again", func() bool { return len(cluster.Requests()) == 4 })
	wantError(t, a.Ready(), "no longer has its issuer")
	wantError(t, b.Ready(), "no longer has its issuer")
	for _, request := range cluster.Requests() {
		testpki.Must(0, cluster.Approve(request.Name))
	}
	testrun.Await(t, "both to be ready", func() bool { return a.Ready() == nil && b.Ready() == nil })
	testpki.Must(0, errors.Join(a.call(b), b.call(a)))
}

func TestABundleForOtherPeersReplacesNothing(t *testing.T) {
	cluster := fake.New(fake.Config{Decide: fake.ApproveAll})
	server := cluster.Serve(nil)
	t.Cleanup(server.Close)
	cluster.SetConfigMap("ns", "cas", map[string]string{"ca.crt": string(testpki.NewCA("theirs").Cert)})
	s := newService(t, server)
	testrun.Await(t, "readiness", func() bool { return s.Ready() == nil })
	if err := s.call(s); err == nil || len(cluster.Requests()) != 1 {
		t.Errorf("%d requests, and a handshake under another CA gives %v", len(cluster.Requests()), err)
	}
}

func TestEachBundleIsJudgedByItselfAndByItsSources(t *testing.T) {
	cluster := fake.New(fake.Config{Decide: fake.ApproveAll})
	server := cluster.Serve(nil)
	t.Cleanup(server.Close)
	for name, bundle := range map[string][]byte{"cas": cluster.CABundle(), "old": cluster.CABundle(), "partner": testpki.NewCA("partner").Cert} {
		cluster.SetConfigMap("ns", name, map[string]string{"ca.crt": string(bundle)})
	}
	s := newService(t, server)
	restart := func(second trust.Source) {
		s.stop()
		s.config.Trust = append(s.config.Trust[:1], agent.Trust{Name: "second", Credentials: s.config.Trust[0].Credentials, Config: trust.Config{Sources: []trust.Source{second}}})
		s.start(t)
		testrun.Await(t, "readiness", func() bool { return s.Ready() == nil })
	}
	restart("configmap:ns/old/ca.crt")
	// A second bundle that keeps the issuer does not hide that the first has lost it.
	next := cluster.AddCA()
	cluster.SwitchCA()
	cluster.SetConfigMap("ns", "cas", map[string]string{"ca.crt": string(next)})
	testrun.Await(t, "a handshake under the new CA", func() bool { return len(cluster.Requests()) == 2 && s.Ready() == nil && s.call(s) == nil })
	s.config.Trust = slices.Clone(s.config.Trust)
	s.config.Trust[0].Sources = []trust.Source{"configmap:ns/partner/ca.crt"}
	if restart("configmap:ns/old/ca.crt"); len(cluster.Requests()) != 2 {
		t.Error("a bundle for other peers has cost a request")
	}
}
