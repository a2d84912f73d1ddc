//go:build e2e

package e2e

import (
	"crypto/tls"
	"crypto/x509/pkix"
	"net"
	"os"
	"os/exec"
	"testing"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

// The floors time what every agent has to wait for. Keys and clients are made off the clock, and nothing is stored.

// A profile has the samples of each step, in milliseconds.
type profile map[string][]float64

func (p profile) time(step string, work func()) { p[step] = append(p[step], milliseconds(work)) }

// report gives each step's median, and returns their sum.
func (p profile) report(b *testing.B) (sum float64) {
	for step, samples := range p {
		b.ReportMetric(median(samples), "step-"+step+"-ms")
		sum += median(samples)
	}
	return sum
}

// timeStart adds one sample of each step of a start. It takes the handshake from a machine that runs.
func (p profile) timeStart(b *testing.B, running *machine) {
	p.time("handshake", func() { running.awaitServing("localhost") })
	p.time("process", func() { check(b, exec.Command(binary, "version").Run()) })

	m := running.newMachine(b, "localhost")
	bootstrap := testpki.Must(clientcmd.RESTConfigFromKubeConfig(m.bootstrap))
	api, hangUp := newClient(bootstrap)
	defer hangUp()
	var pair *tls.Certificate
	obtain := m.prepareRequest(certv1.KubeAPIServerClientKubeletSignerName)
	p.time("client-request", func() { pair = obtain(api) })

	own := rest.AnonymousClientConfig(bootstrap)
	own.CertData, own.KeyData = pemfile.EncodeCertificates(pair.Certificate...), testpki.Must(pemfile.EncodeKey(pair.PrivateKey))
	api, hangUp = newClient(own)
	defer hangUp()
	p.time("node", func() { testpki.Must(api.CoreV1().Nodes().Get(b.Context(), m.name, metav1.GetOptions{})) })

	obtain = m.prepareRequest(servingSigner, "localhost")
	p.time("serving-request", func() { obtain(api) })
}

// newChangeFloor returns a function that times the control plane's part of an address change: the
// patch, its event, and one request from create to signature. There is no handshake.
func newChangeFloor(b *testing.B, f fleet) func(host string) float64 {
	m := f.newMachine(b)
	m.boot().wantKubectl()
	m.Kill()
	api, hangUp := newClient(testpki.Must(clientcmd.BuildConfigFromFlags("", m.path("kubeconfig"))))
	b.Cleanup(hangUp)
	version := testpki.Must(api.CoreV1().Nodes().Get(b.Context(), m.name, metav1.GetOptions{})).ResourceVersion
	events := testpki.Must(api.CoreV1().Nodes().Watch(b.Context(), metav1.ListOptions{FieldSelector: listwatch.ByName(m.name), ResourceVersion: version}))
	return func(host string) float64 {
		obtain := m.prepareRequest(servingSigner, host)
		time.Sleep(time.Second)
		return milliseconds(func() {
			m.SetAddresses(m.name, host)
			<-events.ResultChan()
			obtain(api)
		})
	}
}

// newClient returns a client whose first request has to dial.
func newClient(config *rest.Config) (api kubernetes.Interface, hangUp func()) {
	config.ContentType = runtime.ContentTypeProtobuf
	config.Dial = new(net.Dialer).DialContext // Without a dialer of its own, it would get a cached transport.
	client := testpki.Must(rest.HTTPClientFor(config))
	return testpki.Must(kubernetes.NewForConfigAndClient(config, client)), func() { utilnet.CloseIdleConnectionsFor(client.Transport) }
}

func (m *machine) prepareRequest(signer string, hosts ...string) (obtain func(kubernetes.Interface) *tls.Certificate) {
	request := testpki.Must(csr.New(testpki.NewKey(), csr.Spec{SignerName: signer},
		csr.Template{Subject: pkix.Name{CommonName: m.user(), Organization: []string{"system:nodes"}}, DNSNames: hosts}))
	return func(api kubernetes.Interface) *tls.Certificate {
		return testpki.Must(request.Obtain(m.t.Context(), api.CertificatesV1().CertificateSigningRequests(), nil))
	}
}

// moveToMemory gives a machine that has not started a folder on tmpfs, where a flush costs nothing.
func (m *machine) moveToMemory() {
	m.dir = testpki.Must(os.MkdirTemp("/dev/shm", "certrotor-bench"))
	m.t.Cleanup(func() { _ = os.RemoveAll(m.dir) })
	testfiles.Write(m.path("bootstrap"), m.bootstrap)
}
