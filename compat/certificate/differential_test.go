package certificate_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes"
	clientfake "k8s.io/client-go/kubernetes/fake"
	"k8s.io/client-go/rest"
	clienttesting "k8s.io/client-go/testing"
	clocktesting "k8s.io/utils/clock/testing"

	"github.com/certrotor/certrotor/compat/certificate"
	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
)

// TestBothLibrariesAgree runs each scenario on this package and on client-go's, all at once: they mostly wait.
func TestBothLibrariesAgree(t *testing.T) {
	var running sync.WaitGroup
	for name, scenario := range scenarios {
		for which, lib := range libraries {
			running.Go(func() { t.Run(name+"/"+which, func(t *testing.T) { scenario(newProgram(t, lib)) }) })
		}
	}
	running.Wait()
}

var scenarios = map[string]func(*program){
	"first request": func(p *program) {
		p.Template.IPAddresses, p.Template.URIs = []net.IP{net.IPv4(192, 0, 2, 1)}, []*url.URL{{Scheme: "spiffe", Host: "a.test", Path: "/agent"}}
		p.GetUsages, p.Usages = nil, []certv1.KeyUsage{certv1.UsageKeyEncipherment, certv1.UsageIPsecTunnel}
		p.RequestedCertificateLifetime = new(time.Hour)
		p.open()
		p.want("before Start", fmt.Sprint(p.Current() == nil, p.ServerHealthy(), len(p.requestsAtRest())), "true false 0")
		p.Start()
		p.awaitCertificate("a.test")
		requests := p.requestsAtRest()
		spec := requests[0].Spec
		block, _ := pem.Decode(spec.Request)
		asked := testpki.Must(x509.ParseCertificateRequest(block.Bytes))
		p.want("the request", fmt.Sprintln(len(requests), requests[0].Name[:4], spec.SignerName, spec.Usages, *spec.ExpirationSeconds),
			"1 csr- example.com/agents [key encipherment ipsec tunnel] 3600\n")
		p.want("its names", fmt.Sprint(asked.Subject, asked.DNSNames, asked.IPAddresses, asked.URIs), "CN=agent,O=agents [a.test] [192.0.2.1] [spiffe://a.test/agent]")
		p.want("ServerHealthy", fmt.Sprint(p.ServerHealthy()), "true")
		p.wantCredentials("none")
		p.locked(func() {
			key, _ := pem.Decode(p.stored.Key)
			p.want("the stored key and the metrics", fmt.Sprintln(key.Type, p.ages, p.failures), "EC PRIVATE KEY [] 0\n")
		})
	},
	"GetTemplate": func(p *program) {
		var wanted atomic.Pointer[x509.CertificateRequest]
		p.Template, p.GetTemplate = nil, wanted.Load
		p.open().Start()
		p.want("requests with no template", fmt.Sprint(len(p.requestsAtRest())), "0")
		for _, host := range []string{"a.test", "b.test"} {
			wanted.Store(template(host))
			p.awaitCertificate(host)
		}
		wanted.Store(nil)
		p.want("requests", fmt.Sprint(len(p.requestsAtRest()), p.Current().Leaf.DNSNames), "2 [b.test]")
		p.wantCredentials("none", "agent")
	},
	"bootstrap pair": func(p *program) {
		pair := testpki.NewCA("ca").Leaf()
		p.BootstrapCertificatePEM, p.BootstrapKeyPEM = pair.Cert, pair.Key
		p.want("before Start", commonName(p.open().Current()), "leaf")
		p.locked(func() { p.want("the store", string(p.stored.Cert), string(pair.Cert)) })
		p.Start()
		p.awaitCertificate("a.test")
		p.wantCredentials("leaf")
	},
	"stored certificate": func(p *program) {
		p.stored = testpki.NewCA("ca").Leaf(func(c *x509.Certificate) {
			c.Subject, c.DNSNames = p.Template.Subject, []string{"a.test", "added.test"}
		})
		p.BootstrapCertificatePEM, p.BootstrapKeyPEM = []byte("unused"), []byte("unused")
		p.want("before Start", commonName(p.open().Current()), "agent")
		p.Start()
		p.want("requests", fmt.Sprint(len(p.requestsAtRest())), "0")
	},
	"expired certificate": func(p *program) {
		p.stored = testpki.NewCA("ca").Leaf(testpki.Valid(-2*time.Hour, -time.Hour))
		p.want("before Start", commonName(p.open().Current()), "none")
		p.Start()
		p.awaitCertificate("a.test")
	},
	"no ClientsetFn": func(p *program) {
		p.stored, p.ClientsetFn = testpki.NewCA("ca").Leaf(), nil
		p.open().Start()
		p.want("at rest", fmt.Sprintln(len(p.requestsAtRest()), commonName(p.Current())), "0 leaf\n")
	},
	"rotation": func(p *program) {
		p.cluster.Configure(fake.Config{Decide: fake.ApproveAll, Lifetime: 3 * time.Second})
		p.open().Start()
		p.await("a rotation", func() bool { return len(p.ages) > 0 })
		p.locked(func() { p.want("an age of at least 70%", fmt.Sprint(p.ages[0] >= 2.1 && p.ages[0] < 60), "true") })
	},
	"denial": func(p *program) {
		p.cluster.Configure(fake.Config{Decide: fake.DenyAll})
		p.Name = "tunnel"
		p.open().Start()
		p.await("a failure", func() bool { return p.failures > 0 })
		testrun.Await(p.t, "Ctx's logger to get it", func() bool { return p.log.Count("denied") > 0 && p.log.Count("tunnel") > 0 })
	},
	"refusal": func(p *program) {
		p.cluster.Configure(fake.Config{Fault: func(fake.Call) error { return apierrors.NewUnauthorized("no") }})
		p.open().Start()
		p.await("a failure", func() bool { return p.failures > 0 })
		p.want("ServerHealthy", fmt.Sprint(p.ServerHealthy()), "true")
	},
	"outage": func(p *program) {
		var up atomic.Bool
		connect := p.ClientsetFn
		p.ClientsetFn = func(current *tls.Certificate) (kubernetes.Interface, error) {
			if up.Load() {
				return connect(current)
			}
			refuse := func(context.Context, string, string) (net.Conn, error) { return nil, errors.New("refused") }
			return kubernetes.NewForConfig(&rest.Config{Host: "https://127.0.0.1:1", Dial: refuse})
		}
		p.open().Start()
		p.await("a failure", func() bool { return p.failures > 0 })
		p.want("ServerHealthy", fmt.Sprint(p.ServerHealthy()), "false")
		up.Store(true)
		p.awaitCertificate("a.test")
		p.want("ServerHealthy", fmt.Sprint(p.ServerHealthy()), "true")
	},
	"a first request waits": func(p *program) {
		p.cluster.Configure(fake.Config{})
		p.open().Start()
		p.want("ServerHealthy", fmt.Sprint(len(p.requestsAtRest()), p.ServerHealthy()), "1 false")
	},
	"a gateway's 500": func(p *program) {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { http.Error(w, "down", http.StatusInternalServerError) }))
		p.t.Cleanup(server.Close)
		p.ClientsetFn = func(*tls.Certificate) (kubernetes.Interface, error) {
			return kubernetes.NewForConfig(&rest.Config{Host: server.URL})
		}
		p.open().Start()
		p.await("a failure", func() bool { return p.failures > 0 })
		p.want("ServerHealthy", fmt.Sprint(p.ServerHealthy()), "false")
	},
	"the pointer through Start": func(p *program) {
		p.stored = testpki.NewCA("ca").Leaf(func(c *x509.Certificate) {
			c.Subject, c.DNSNames, c.IPAddresses = p.Template.Subject, p.Template.DNSNames, nil
		})
		before := p.open().Current()
		p.Start()
		p.want("at rest", fmt.Sprint(len(p.requestsAtRest()), p.Current() == before), "0 true")
	},
	"Update fails": func(p *program) {
		disk := &daemon{diskFull: true}
		dir := p.t.TempDir()
		p.CertificateStore = faultyStore{testpki.Must(p.newFileStore("agent", dir, dir, "", "")), disk}
		p.open().Start()
		p.await("a failure", func() bool { return p.failures > 0 })
		p.want("Current", commonName(p.Current()), "none")
		disk.locked(func() { disk.diskFull = false })
		p.awaitCertificate("a.test")
	},
	"odd names": func(p *program) {
		p.Template.DNSNames = []string{" b.test", "127.0.0.1", "Node-1.Example.com.", "a.test", "host:10250"}
		p.open().Start()
		p.awaitCertificate("a.test")
		p.want("the names", fmt.Sprintf("%q %d", p.Current().Leaf.DNSNames, len(p.requestsAtRest())), fmt.Sprintf("%q 1", p.Template.DNSNames))
	},
	"a name that cannot be sent": func(p *program) {
		p.Template.DNSNames = []string{"bücher.test"}
		p.open().Start()
		p.await("a failure", func() bool { return p.failures > 0 })
	},
	"an empty template": func(p *program) {
		p.Template = new(x509.CertificateRequest)
		p.open().Start()
		testrun.Await(p.t, "a certificate", func() bool { return p.Current() != nil })
	},
	"a signer's clock is ahead": func(p *program) {
		p.cluster.Configure(fake.Config{Decide: fake.ApproveAll, Clock: clocktesting.NewFakePassiveClock(time.Now().Add(time.Hour))})
		p.open().Start()
		p.awaitCertificate("a.test")
	},
	"no signer and no client": func(p *program) {
		p.stored, p.ClientsetFn, p.SignerName = testpki.NewCA("ca").Leaf(), nil, ""
		p.want("Current", commonName(p.open().Current()), "leaf")
	},
	"RotateCerts": func(p *program) {
		rotate := p.open().Manager.(interface{ RotateCerts() (bool, error) }).RotateCerts
		for _, decide := range []fake.Verdict{fake.Approved, fake.Denied, fake.Approved} {
			p.cluster.Configure(fake.Config{Decide: func(*certv1.CertificateSigningRequest) fake.Verdict { return decide }})
			before := p.Current()
			ok, err := rotate()
			p.want("the result", fmt.Sprint(ok, err, p.Current() != before), fmt.Sprint(decide == fake.Approved, nil, decide == fake.Approved))
		}
		p.want("requests", fmt.Sprint(len(p.requestsAtRest())), "3")
		p.wantCredentials("none", "agent")
	},
	"a wrapper renames the CSR": func(p *program) {
		p.ClientsetFn = func(*tls.Certificate) (kubernetes.Interface, error) {
			return clientset{client: renaming{p.cluster.CSRs()}}, nil
		}
		p.open().Start()
		p.awaitCertificate("a.test")
	},
	"a fake has objects without names": func(p *program) {
		p.ClientsetFn = func(*tls.Certificate) (kubernetes.Interface, error) { return nameless(p.cluster), nil }
		p.open().Start()
		p.awaitCertificate("a.test")
	},
	"the folder holds only the pair": func(p *program) {
		dir := p.t.TempDir()
		p.CertificateStore = testpki.Must(p.newFileStore("agent", dir, dir, "", ""))
		p.open()
		p.want("files without a pair", fmt.Sprint(len(testpki.Must(os.ReadDir(dir)))), "0")
		expired := testpki.NewCA("ca").Leaf(testpki.Valid(-2*time.Hour, -time.Hour))
		p.BootstrapCertificatePEM, p.BootstrapKeyPEM = expired.Cert, expired.Key
		p.open()
		p.want("files with one", fmt.Sprint(len(testpki.Must(os.ReadDir(dir)))), "2")
	},
	"the bootstrap pair replaces an expired one": func(p *program) {
		p.stored = testpki.NewCA("ca").Leaf(testpki.Valid(-2*time.Hour, -time.Hour))
		pair := testpki.NewCA("ca").Leaf()
		p.BootstrapCertificatePEM, p.BootstrapKeyPEM = pair.Cert, pair.Key
		p.open().locked(func() { p.want("the store", string(p.stored.Cert), string(pair.Cert)) })
	},
	"a named pair is not copied": func(p *program) {
		dir, ca := p.t.TempDir(), testpki.NewCA("ca")
		for range 2 {
			pair := ca.Leaf()
			testfiles.Write(dir+"/named.pem", pair.Cert, pair.Key)
			p.CertificateStore, p.ClientsetFn = testpki.Must(p.newFileStore("agent", dir, dir, dir+"/named.pem", dir+"/named.pem")), nil
			p.want("the named pair is current", fmt.Sprint(p.open().Current().Leaf.Equal(pair.TLS.Leaf)), "true")
		}
	},
	"either store": func(p *program) {
		for _, other := range libraries {
			dir := p.t.TempDir()
			p.CertificateStore = testpki.Must(other.newFileStore("agent", dir, dir, "", ""))
			p.open().Start()
			p.awaitCertificate("a.test")
			p.Stop()
		}
	},
	"Stop": func(p *program) { wantStopped(p, func() { p.Stop(); p.Stop() }) },
	"Ctx": func(p *program) {
		ctx, cancel := context.WithCancel(*p.Ctx)
		p.Ctx = &ctx
		wantStopped(p, cancel)
	},
	"mistakes": func(p *program) {
		both, badPair, badStore := p.Config, p.Config, p.Config
		both.Usages = []certv1.KeyUsage{certv1.UsageClientAuth}
		badPair.BootstrapCertificatePEM, badPair.BootstrapKeyPEM = []byte("x"), []byte("y")
		badStore.CertificateStore = ownStore{&program{library: library{empty: errors.New("out of order")}}}
		for i, config := range []certificate.Config{both, badPair, badStore} {
			if _, err := p.newManager(&config); err == nil {
				p.t.Errorf("mistake %d was taken", i)
			}
		}
	},
	"FileStore": func(p *program) {
		dir, keyDir, ca := p.t.TempDir(), p.t.TempDir(), testpki.NewCA("ca")
		files := testpki.Must(p.newFileStore("agent", dir, keyDir, filepath.Join(dir, "named.crt"), filepath.Join(dir, "named.key")))
		_, err := files.Current()
		p.want("when empty", fmt.Sprintf("%T", err), fmt.Sprintf("%T", p.empty))
		wantPair := func(pair testpki.Pair) {
			p.t.Helper()
			p.want("the serial", testpki.Must(files.Current()).Leaf.SerialNumber.String(), pair.TLS.Leaf.SerialNumber.String())
		}
		for _, paths := range [][2]string{{dir + "/agent.crt", keyDir + "/agent.key"}, {dir + "/named.crt", dir + "/named.key"}} {
			pair := ca.Leaf()
			testfiles.Write(paths[0], pair.Cert)
			testfiles.Write(paths[1], pair.Key)
			wantPair(pair)
		}
		pair := ca.Leaf()
		p.want("Update's result", commonName(testpki.Must(files.Update(pair.Cert, pair.Key))), "leaf")
		wantPair(pair)
		p.want("CurrentPath", strings.TrimPrefix(files.CurrentPath(), dir), string(os.PathSeparator)+"agent-current.pem")

		p.CertificateStore = files
		p.open().Start()
		p.awaitCertificate("a.test")
		for _, other := range libraries {
			wantPair(testpki.Pair{TLS: testpki.Must(testpki.Must(other.newFileStore("agent", dir, dir, "", "")).Current())})
		}
		wantPair(testpki.Pair{TLS: p.Current()})
	},
}

func wantStopped(p *program, stop func()) {
	var wanted atomic.Pointer[x509.CertificateRequest]
	wanted.Store(template("a.test"))
	p.Template, p.GetTemplate = nil, wanted.Load
	p.open().Start()
	p.awaitCertificate("a.test")
	stop()
	time.Sleep(100 * time.Millisecond)
	wanted.Store(template("b.test"))
	p.want("after the end", fmt.Sprint(len(p.requestsAtRest()), p.Current().Leaf.DNSNames), "1 [a.test]")
}

type renaming struct{ csr.Client }

func (c renaming) Create(ctx context.Context, request *certv1.CertificateSigningRequest, options metav1.CreateOptions) (*certv1.CertificateSigningRequest, error) {
	request.Name, request.GenerateName = "", "own-"
	return c.Client.Create(ctx, request, options)
}

// nameless answers as adopters' own fakes do: with a UID, and in a watch with a status.
func nameless(cluster *fake.Cluster) kubernetes.Interface {
	api, bare := clientfake.NewClientset(), certv1.CertificateSigningRequest{ObjectMeta: metav1.ObjectMeta{UID: "one"}}
	api.PrependReactor("create", "*", func(action clienttesting.Action) (bool, runtime.Object, error) {
		_, err := cluster.CSRs().Create(context.Background(), action.(clienttesting.CreateAction).GetObject().(*certv1.CertificateSigningRequest), metav1.CreateOptions{})
		return true, bare.DeepCopy(), err
	})
	api.PrependReactor("list", "*", func(clienttesting.Action) (bool, runtime.Object, error) {
		return true, &certv1.CertificateSigningRequestList{Items: []certv1.CertificateSigningRequest{bare}}, nil
	})
	api.PrependWatchReactor("*", func(clienttesting.Action) (bool, watch.Interface, error) {
		answer, watcher := bare.DeepCopy(), watch.NewFakeWithChanSize(1, false)
		answer.Status = cluster.Requests()[0].Status
		watcher.Add(answer)
		return true, watcher, nil
	})
	return api
}
