package fleet_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"log/slog"
	"net"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/cluster/fleet"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
)

// probed returns a View of Nodes whose kubelets are at these ports on loopback.
func probed(t *testing.T, ports map[string]net.Listener, reports map[string]string) *fleet.View {
	cluster := fake.New(fake.Config{})
	for name, listener := range ports {
		object := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}}
		if report, found := reports[name]; found {
			object.Annotations = map[string]string{fleet.ReportAnnotation: report}
		}
		if listener != nil {
			object.Status.Addresses = []corev1.NodeAddress{{Type: corev1.NodeHostName}, {Type: corev1.NodeInternalIP, Address: "127.0.0.1"}}
			object.Status.DaemonEndpoints.KubeletEndpoint.Port = int32(listener.Addr().(*net.TCPAddr).Port)
		}
		cluster.SetNode(object)
	}
	server := cluster.Serve(listen(t))
	t.Cleanup(server.Close)
	view := testpki.Must(fleet.NewView(func() (*rest.Config, error) { return clientcmd.RESTConfigFromKubeConfig(server.AdminKubeconfig()) }, ""))
	testrun.Start(t, func(ctx context.Context) error { view.Follow(ctx, func() bool { return true }); return nil })
	testrun.Await(t, "the Nodes", func() bool { return view.Err() == nil })
	return view
}

func listen(t *testing.T) net.Listener {
	listener := testpki.Must(net.Listen("tcp", "127.0.0.1:0"))
	t.Cleanup(func() { _ = listener.Close() })
	return listener
}

func serve(t *testing.T, pair tls.Certificate) net.Listener {
	kubelet := httptest.NewUnstartedServer(nil)
	kubelet.Config.ErrorLog = slog.NewLogLogger(slog.DiscardHandler, slog.LevelError)
	kubelet.TLS = &tls.Config{Certificates: []tls.Certificate{pair}, ClientAuth: tls.RequireAnyClientCert, MaxVersion: tls.VersionTLS12}
	kubelet.StartTLS()
	t.Cleanup(kubelet.Close)
	return kubelet.Listener
}

func TestProbeJudgesWhatAKubeletServes(t *testing.T) {
	ca, old := testpki.NewCA("ca", testpki.Valid(-2*time.Hour, 48*time.Hour)), testpki.NewCA("old")
	certificate := func(name string) string {
		return fmt.Sprintf(`{"name":%q,"notAfter":"2200-01-01T00:00:00Z","rotateAt":"2199-01-01T00:00:00Z","issuerKeys":[%q]}`, name, fleet.KeyID(ca.TLS.Leaf))
	}
	clientOnly := `{"v":1,"certificates":[` + certificate("client") + `]}`
	both := `{"v":1,"certificates":[` + certificate("client") + "," + certificate("serving") + `]}`
	valid, expired := ca.Leaf().TLS, ca.Leaf(testpki.Valid(-time.Hour, -time.Minute)).TLS
	cases := map[string]struct {
		served   *tls.Certificate
		report   string
		state    fleet.State
		why      string
		complies bool
	}{
		"valid":       {valid, "", fleet.Healthy, "", false},
		"expired":     {expired, "", fleet.Expired, "the serving certificate has expired", false},
		"starting":    {nil, "", fleet.Silent, "no report, and the probe failed: the Node has no address", false},
		"self-signed": {testpki.NewCA("self").TLS, "", fleet.Stuck, "self-signed", false},
		"unrelated":   {testpki.NewCA("ca").Leaf().TLS, "", fleet.Stuck, "does not verify", false},
		"unnamed":     {ca.Leaf(func(c *x509.Certificate) { c.IPAddresses = nil }).TLS, "", fleet.Stuck, "names neither", false},
		"borrowed":    {ca.Leaf(func(c *x509.Certificate) { c.Subject.CommonName = "system:node:valid" }).TLS, "", fleet.Stuck, "belongs to", false},
		"keyless":     {&tls.Certificate{Certificate: valid.Certificate, PrivateKey: testpki.NewKey()}, "", fleet.Silent, "the probe failed", false},

		"client-only":     {valid, clientOnly, fleet.Healthy, "", true},
		"client-only-old": {old.Leaf().TLS, clientOnly, fleet.Healthy, "", false},
		"client-only-off": {nil, clientOnly, fleet.Degraded, "the probe failed", false},
		"no-kubelet":      {nil, both, fleet.Healthy, "", true},
		"restarted":       {valid, both, fleet.Healthy, "", true},
		"not-restarted":   {old.Leaf().TLS, both, fleet.Healthy, "", false},
		"left-behind":     {expired, both, fleet.Expired, "its kubelet serves a certificate that has expired", false},
		"own-way":         {testpki.NewCA("self").TLS, both, fleet.Degraded, "its kubelet serves a wrong certificate", false},
	}
	ports, reports := map[string]net.Listener{}, map[string]string{}
	for name, c := range cases {
		if ports[name] = nil; c.served != nil {
			ports[name] = serve(t, *c.served)
		}
		if c.report != "" {
			reports[name] = c.report
		}
	}
	view := probed(t, ports, reports)
	view.Probe(t.Context(), cas(slices.Concat(ca.Cert, old.Cert)))
	for _, f := range fleet.Judge(testpki.Must(view.Nodes()), fleet.Gates{IssuedBy: cas(ca.Cert)}, time.Now()) {
		if c := cases[f.Name]; f.State != c.state || !strings.Contains(strings.Join(f.Why, "; "), c.why) || c.complies != (len(f.Unmet) == 0) {
			t.Errorf("%s is %s because %q, and fails the gate because %q", f.Name, f.State, f.Why, f.Unmet)
		}
	}
}

func TestAProbeEndsWithItsContextAndIsThenNoSuccess(t *testing.T) {
	mute := listen(t)
	view := probed(t, map[string]net.Listener{"mute": mute}, nil)
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		defer cancel()
		if conn, err := mute.Accept(); err == nil {
			context.AfterFunc(t.Context(), func() { _ = conn.Close() })
		}
	}()
	view.Probe(ctx, nil)
	if f := fleet.Judge(testpki.Must(view.Nodes()), fleet.Gates{}, time.Now())[0]; f.State != fleet.Silent || !strings.HasSuffix(f.Why[0], "no answer yet") {
		t.Errorf("%s because %q", f.State, f.Why)
	}
}
