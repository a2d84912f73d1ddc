package agent_test

import (
	"context"
	"fmt"
	"net"
	"path/filepath"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	certv1 "k8s.io/api/certificates/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/certrotor/certrotor/agent"
	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
	"github.com/certrotor/certrotor/node"
)

// A host is a fake cluster with the Node n1, and an agent for that node.
type host struct {
	*agent.Agent
	t       *testing.T
	cluster *fake.Cluster
	server  *fake.Server
	root    string
	log     testrun.Log
}

func newHost(t *testing.T, config fake.Config) *host {
	h := &host{t: t, cluster: fake.New(config), root: t.TempDir()}
	h.cluster.SetAddresses("n1", "localhost")
	h.server = h.cluster.Serve(testpki.Must(net.Listen("tcp", "127.0.0.1:0")))
	t.Cleanup(h.server.Close)
	testfiles.Write(h.path("bootstrap"), h.server.BootstrapKubeconfig())
	return h
}

func (h *host) path(name string) string { return filepath.Join(h.root, name) }

func (h *host) config(certificates ...agent.Certificate) agent.Config {
	return agent.Config{
		Dir: h.path("pki"), Certificates: certificates, Logger: h.log.Logger(),
		Node: &agent.Node{Config: node.Config{Name: "n1", BootstrapKubeconfig: h.path("bootstrap")}},
	}
}

func (h *host) start(config agent.Config) (stop func()) {
	h.Agent = testpki.Must(agent.New(config))
	return testrun.Start(h.t, h.Run)
}

func (h *host) once(ctx context.Context, config agent.Config) error {
	h.Agent = testpki.Must(agent.New(config))
	return h.Once(ctx)
}

func (h *host) awaitReady() {
	h.t.Helper()
	testrun.Await(h.t, "readiness", func() bool { return h.Ready() == nil })
}

func (h *host) awaitNotReady(why string) {
	h.t.Helper()
	testrun.Await(h.t, why, func() bool { return strings.Contains(fmt.Sprint(h.Ready()), why) })
}

func (h *host) wantRequests(want int) {
	h.t.Helper()
	if got := len(h.cluster.Requests()); got != want {
		h.t.Errorf("%d requests, want %d", got, want)
	}
}

// gauge returns a metric's value for its labels' values, or -1.
func (h *host) gauge(metric string, labels ...string) float64 {
	registry := prometheus.NewRegistry()
	registry.MustRegister(h.Metrics())
	for _, family := range testpki.Must(registry.Gather()) {
		for _, sample := range family.Metric {
			if family.GetName() == "certrotor_"+metric && sample.Label[0].GetValue() == labels[0] && sample.Label[len(labels)-1].GetValue() == labels[len(labels)-1] {
				return sample.Gauge.GetValue()
			}
		}
	}
	return -1
}

func serving(name string) agent.Certificate {
	return agent.Certificate{
		Name: name, Template: csr.Template{DNSNames: []string{name + ".test"}},
		Spec: csr.Spec{SignerName: "example.com/" + name, Usages: []certv1.KeyUsage{certv1.UsageServerAuth}},
	}
}

type kubeconfig string

func (path kubeconfig) RESTConfig() (*rest.Config, error) {
	return clientcmd.BuildConfigFromFlags("", string(path))
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want %q", err, text)
	}
}
