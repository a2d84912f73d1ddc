package fleet_test

import (
	"context"
	"crypto"
	"crypto/sha256"
	"crypto/tls"
	"encoding/pem"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/fleet"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
	"github.com/certrotor/certrotor/internal/truststatus"
	"github.com/certrotor/certrotor/manager"
)

func TestAReportIsWrittenOnlyOnAChange(t *testing.T) {
	onSite(t, 1, func(s *site) {
		h := s.hosts[0]
		wantWrites := func(when string, want int) {
			if s.pass(time.Minute); h.takeWrites() != want {
				s.Errorf("%s did not take %d writes", when, want)
			}
		}
		wantWrites("the first boot", 1)
		s.annotate(h.name, "heartbeat", "1")
		h.boot()
		wantWrites("a restart", 0)
		h.member.Node.Serving().Renew()
		wantWrites("a rotation", 1)
		s.annotate(h.name, fleet.ReportAnnotation, "overwritten")
		wantWrites("a repair", 1)
		s.wantWorst(fleet.Healthy, "")

		for range 600 {
			s.annotate(h.name, fleet.ReportAnnotation, "overwritten")
			s.pass(time.Second)
		}
		if writes := h.takeWrites(); writes < 55 || writes > 66 {
			s.Errorf("%d writes in ten minutes of changes", writes)
		}
	})
}

func TestAFailedWriteIsRepeated(t *testing.T) {
	onSite(t, 0, func(s *site) {
		s.configure(fake.Config{Decide: fake.ApproveAll, Fault: func(call fake.Call) error {
			return map[string]error{"patch": errors.New("broken")}[call.Verb]
		}})
		s.addHost().boot()
		s.pass(time.Minute)
		if s.wantWorst(fleet.Silent, "no report"); s.hosts[0].member.Unfinished() == nil {
			s.Error("nothing is left to do")
		}
		s.configure(fake.Config{})
		s.pass(time.Minute)
		if s.wantWorst(fleet.Healthy, ""); s.hosts[0].member.Unfinished() != nil {
			s.Error(s.hosts[0].member.Unfinished())
		}
	})
}

func TestANodeThatIsOffBecomesOverdueAndThenExpired(t *testing.T) {
	onSite(t, 2, func(s *site) {
		s.hosts[1].stop()
		s.pass(lifetime * 95 / 100)
		if f := s.wantWorst(fleet.Overdue, "past its deadline"); f.Name != "n01" || f.Invalid {
			s.Errorf("%+v", f)
		}
		s.pass(lifetime / 10)
		if f := s.wantWorst(fleet.Expired, "has expired"); !f.Invalid {
			s.Errorf("%+v", f)
		}
	})
}

func TestAStuckNodeHasItsRequestAndTheReason(t *testing.T) {
	for _, silent := range []bool{false, true} {
		onSite(t, 0, func(s *site) {
			h := s.addHost()
			h.silent = silent
			h.boot()
			s.configure(fake.Config{})
			h.member.Node.Serving().Renew()
			if s.pass(2 * time.Second); !silent {
				s.wantWorst(fleet.Healthy, "")
			}
			s.pass(time.Minute)
			i := slices.IndexFunc(s.Requests(), func(r *certv1.CertificateSigningRequest) bool { return len(r.Status.Conditions) == 0 })
			name := s.Requests()[i].Name
			s.wantWorst(fleet.Stuck, "serving request "+name+" awaits approval")
			if err := s.Deny(name, "not\x1b yours"); err != nil {
				s.Fatal(err)
			}
			s.pass(2 * time.Second)
			s.wantWorst(fleet.Stuck, "yours")
			if silent && h.takeWrites() > 0 {
				s.Error("it wrote a report")
			}
		})
	}
}

func TestTroubleWithTheCAsIsReported(t *testing.T) {
	onSite(t, 1, func(s *site) {
		old := s.CABundle()
		next := s.AddCA()
		s.publish(next)
		s.wantWorst(fleet.Stuck, "the API server does not verify")
		s.wantUnmet(fleet.Gates{Trusts: cas(next)}, 1)
		s.publish(old)
		s.wantWorst(fleet.Healthy, "")
		s.source.status.Store(&truststatus.Status{Sources: []truststatus.EndpointStatus{{Name: "file:x", Err: errors.New("gone")}}})
		s.pass(5 * time.Second)
		s.wantWorst(fleet.Stuck, "the CAs from file:x: gone")
	})
}

func TestACAThatIsNotInTheKubeconfigOpensNoGate(t *testing.T) {
	onSite(t, 1, func(s *site) {
		path := filepath.Join(s.hosts[0].dir, "kubeconfig")
		if err := errors.Join(os.Remove(path), os.Mkdir(path, 0o700)); err != nil {
			s.Fatal(err)
		}
		next := cas(s.AddCA())
		s.publish(s.CABundle())
		s.wantWorst(fleet.Stuck, "kubeconfig")
		s.wantUnmet(fleet.Gates{Trusts: next}, 1)
	})
}

func TestAReportIsOnlyANodesWord(t *testing.T) {
	onSite(t, 0, func(s *site) {
		s.addHost()
		for text, why := range map[string]string{
			"":                            "it is damaged",
			`{"v": 1, "certificates": 7}`: "it is damaged",
			`{"v": 2, "certificates": 7}`: "takes a newer certrotor",
			`{"v": 1, "certificates": [{"notAfter": "2030-01-01T00:00:00+24:00"}]}`: "impossible date",
			`{"v": 1}`:                "it has no certificate",
			strings.Repeat(" ", 4097): "longer than 4096 bytes",
			`{"v": 1, "certificates": [{"name": "a"}, {"name": "a"}]}`: "one certificate twice",
		} {
			s.annotate("n00", fleet.ReportAnnotation, text)
			s.wantWorst(fleet.Silent, why)
			s.wantUnmet(fleet.Gates{IssuedBy: cas(s.CABundle())}, 1)
		}
		s.annotate("n00", fleet.ReportAnnotation, `{"v": 1, "certificates": [{"name": "a\u001b[2J\tb", "problem": "`+strings.Repeat("é", 1000)+`"}]}`)
		if f := s.wantWorst(fleet.Stuck, "no a [2J b certificate"); len(f.Report.Certificates[0].Problem) > 300 {
			s.Error("a text is not cut")
		}
		s.wantUnmet(fleet.Gates{IssuedBy: cas(s.CABundle())}, 1)
	})
}

// TestVersion1 has a report as the first release with reports wrote it.
func TestVersion1(t *testing.T) {
	onSite(t, 0, func(s *site) {
		s.addHost()
		ca := cas(s.CABundle())
		s.annotate("n00", fleet.ReportAnnotation, fmt.Sprintf(`{"v":1,"certificates":[{"name":"client","notAfter":"2001-01-01T00:00:00Z",`+
			`"rotateAt":"2000-10-01T00:00:00Z","issuer":"CN=ca","issuerKeys":["%.10x"],"state":"idle"}],"cas":["%.10[1]x"]}`, sha256.Sum256(ca[0].RawSubjectPublicKeyInfo)))
		s.wantWorst(fleet.Healthy, "")
		s.wantUnmet(fleet.Gates{Trusts: ca, IssuedBy: ca}, 0)
	})
}

func TestAReportOfManyCertificatesKeepsTheNodesOwnAndTheWorst(t *testing.T) {
	onSite(t, 0, func(s *site) {
		others := map[string]*manager.Manager{}
		for i := range 100 {
			others[fmt.Sprint("service-", i)] = testpki.Must(manager.New(manager.Config{
				Spec: csr.Spec{SignerName: "example.com/signer", Usages: []certv1.KeyUsage{certv1.UsageServerAuth}}, Template: &csr.Template{DNSNames: []string{"a.test"}}, Client: s.CSRs(), Logger: slog.New(slog.DiscardHandler),
			}))
			testrun.Start(s.T, others[fmt.Sprint("service-", i)].Run)
		}
		h := s.addHost()
		h.others = others
		h.boot()
		s.configure(fake.Config{})
		others["service-77"].Renew()
		h.boot()
		s.pass(time.Minute)
		s.wantWorst(fleet.Stuck, "service-77: request")
		s.wantUnmet(fleet.Gates{IssuedBy: cas(s.CABundle())}, 0)
	})
}

// An absentDevice makes keys that then cannot be used.
type absentDevice struct{ testpki.Vault }

type absentKey struct{ crypto.Signer }

func (*absentDevice) Generate() (crypto.Signer, error) { return absentKey{testpki.NewKey()}, nil }

func (*absentDevice) Encode(crypto.Signer) (*pem.Block, error) { return new(pem.Block), nil }

func (absentKey) Check() error { return errors.New("the TPM is away") }

func TestAKeyThatCannotSignIsReported(t *testing.T) {
	onSite(t, 0, func(s *site) {
		db := testpki.Must(manager.New(manager.Config{
			Spec: csr.Spec{SignerName: "example.com/signer", Usages: []certv1.KeyUsage{certv1.UsageServerAuth}}, Template: &csr.Template{DNSNames: []string{"a.test"}},
			Client: s.CSRs(), Keys: new(absentDevice), Logger: slog.New(slog.DiscardHandler),
		}))
		testrun.Start(s.T, db.Run)
		h := s.addHost()
		h.others = map[string]*manager.Manager{"db": db}
		h.boot()
		s.pass(time.Minute)
		if f := s.wantWorst(fleet.Stuck, "db: the TPM is away"); f.Invalid {
			s.Errorf("there is no certificate: %q", f.Why)
		}
	})
}

func TestProbeReadsWhatAKubeletServes(t *testing.T) {
	cluster, ca := fake.New(fake.Config{}), testpki.NewCA("ca")
	for name, pair := range map[string]testpki.Pair{"valid": ca.Leaf(), "expired": ca.Leaf(testpki.Valid(-time.Hour, -time.Minute))} {
		kubelet := httptest.NewUnstartedServer(nil)
		kubelet.Config.ErrorLog = slog.NewLogLogger(slog.DiscardHandler, slog.LevelError)
		kubelet.TLS = &tls.Config{Certificates: []tls.Certificate{*pair.TLS}, ClientAuth: tls.RequireAnyClientCert, MaxVersion: tls.VersionTLS12}
		kubelet.StartTLS()
		defer kubelet.Close()
		object := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}}
		object.Status.Addresses = []corev1.NodeAddress{{Type: corev1.NodeHostName}, {Type: corev1.NodeInternalIP, Address: "127.0.0.1"}}
		object.Status.DaemonEndpoints.KubeletEndpoint.Port = int32(kubelet.Listener.Addr().(*net.TCPAddr).Port)
		cluster.SetNode(object)
	}
	cluster.SetAddresses("starting")
	server := cluster.Serve(testpki.Must(net.Listen("tcp", "127.0.0.1:0")))
	defer server.Close()
	view := testpki.Must(fleet.NewView(testpki.Must(clientcmd.RESTConfigFromKubeConfig(server.AdminKubeconfig())), ""))
	testrun.Start(t, func(ctx context.Context) error { view.Follow(ctx, func() bool { return true }); return nil })
	testrun.Await(t, "the Nodes", func() bool { return view.Err() == nil })
	if err := view.Probe(t.Context()); err != nil {
		t.Fatal(err)
	}
	var got []string
	for _, f := range fleet.Judge(testpki.Must(view.Nodes()), fleet.Gates{IssuedBy: cas(ca.Cert)}, time.Now()) {
		got = append(got, fmt.Sprint(f.Name, " ", f.State, f.Why, len(f.Unmet)))
	}
	want := []string{
		"expired expired[the serving certificate has expired] 1",
		"starting silent[no report, and the probe failed: the Node has no address] 1", "valid healthy[] 1",
	}
	if !slices.Equal(got, want) {
		t.Errorf("got %q", got)
	}
}
