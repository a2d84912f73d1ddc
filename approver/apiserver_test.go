package approver_test

import (
	"bufio"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/certrotor/certrotor/approver"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

// services lists nothing, and has a watch that the test feeds.
type services struct {
	forbidden atomic.Bool
	events    chan watch.Event
}

func (c *services) List(context.Context, metav1.ListOptions) (*corev1.ServiceList, error) {
	if c.forbidden.Load() {
		return nil, forbidden()
	}
	return &corev1.ServiceList{ListMeta: metav1.ListMeta{ResourceVersion: "1"}}, nil
}

func (c *services) Watch(context.Context, metav1.ListOptions) (watch.Interface, error) {
	return watch.NewProxyWatcher(c.events), nil
}

func (c *services) send(kind watch.EventType, name string, ips ...string) {
	c.events <- watch.Event{Type: kind, Object: &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: name, ResourceVersion: "2"},
		Spec:       corev1.ServiceSpec{ClusterIP: ips[0], ClusterIPs: ips},
	}}
	pass(0)
}

func forbidden() error {
	return apierrors.NewForbidden(corev1.Resource("any"), "", errors.New("no role"))
}

func TestTheServiceIPIsLearnedFirstAndNeverApproved(t *testing.T) {
	inScene(t, func(s *scene) {
		api := &services{events: make(chan watch.Event)}
		api.forbidden.Store(true)
		s.config.Services, s.config.Reserved = api, nil
		s.SetAddresses("node-1", "10.0.0.1", "10.0.96.1", "fd00::96")
		own, stolen, stolen6 := s.ask("node-1", "10.0.0.1"), s.ask("node-1", "10.0.96.1"), s.ask("node-1", "fd00::96")
		a := s.start()
		wantHeldBy := func(cause string) {
			t.Helper()
			if err := a.Status().Err; err == nil || !strings.Contains(err.Error(), cause) || s.count("update") > 0 {
				t.Errorf("%d writes and the error %v, want none and %q", s.count("update"), err, cause)
			}
		}
		wantHeldBy("rbac.yaml")
		api.forbidden.Store(false)
		pass(time.Minute)
		api.send(watch.Added, "other", "10.0.96.2")
		wantHeldBy("is missing")

		api.send(watch.Added, "kubernetes", "10.0.96.1", "fd00::96")
		s.want(own, approved)
		s.want(stolen, reserved)
		s.want(stolen6, reserved)

		api.send(watch.Deleted, "kubernetes", "10.0.96.1")
		s.want(s.ask("node-1", "10.0.0.1"), approved)
		waiting := s.ask("node-1", "10.0.97.1")
		s.want(waiting, pending)
		api.send(watch.Added, "kubernetes", "10.0.97.1")
		s.want(waiting, reserved)
		s.want(s.ask("node-1", "10.0.96.1"), reserved)
	})
}

func TestTheAPIServersNamesGoOnlyToAControlPlaneNode(t *testing.T) {
	for name, want := range map[string]string{
		"10.0.0.100": "Waiting ReservedName", "api.test": "Waiting ReservedName", "a.wild.test": "Waiting ReservedName",
		"10.0.0.101": approved, "a.b.wild.test": approved, "wild.test": approved,
	} {
		inScene(t, func(s *scene) {
			s.config.AllowDNS = []string{".*"}
			s.config.Nodes = nodesOverTLS{s.Nodes(), testpki.NewCA("ca").Leaf(func(c *x509.Certificate) {
				c.DNSNames, c.IPAddresses = []string{"API.test", "*.wild.test"}, []net.IP{net.ParseIP("10.0.0.100")}
			}).TLS}
			s.SetAddresses("node-1", name)
			request := s.ask("node-1", name)
			s.start()
			s.wantOutcome(request, want)
			s.SetNode(&corev1.Node{
				ObjectMeta: metav1.ObjectMeta{Name: "node-1", Labels: map[string]string{"node-role.kubernetes.io/control-plane": ""}},
				Status:     corev1.NodeStatus{Addresses: []corev1.NodeAddress{{Address: name}}},
			})
			s.want(request, approved)
		})
	}
}

// nodesOverTLS makes an HTTPS request before each list, as a real client does.
type nodesOverTLS struct {
	approver.NodeClient
	server *tls.Certificate
}

func (c nodesOverTLS) List(ctx context.Context, options metav1.ListOptions) (*corev1.NodeList, error) {
	near, far := net.Pipe()
	go func() {
		conn := tls.Server(far, &tls.Config{Certificates: []tls.Certificate{*c.server}})
		_, _ = http.ReadRequest(bufio.NewReader(conn))
		_ = far.Close()
	}()
	transport := &http.Transport{
		TLSClientConfig: &tls.Config{InsecureSkipVerify: true},
		DialContext:     func(context.Context, string, string) (net.Conn, error) { return near, nil },
	}
	if response, err := transport.RoundTrip(testpki.Must(http.NewRequestWithContext(ctx, http.MethodGet, "https://api.test", nil))); err == nil {
		_ = response.Body.Close()
	}
	return c.NodeClient.List(ctx, options)
}
