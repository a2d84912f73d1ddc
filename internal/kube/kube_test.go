package kube_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

// refusing returns a Conn to a server that answers with this code, and what the server sees.
func refusing(t *testing.T, code int) (*kube.Conn, <-chan string) {
	seen := make(chan string, 100)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		seen <- fmt.Sprint(r.Method, " ", r.URL, " ", r.Header.Get("Content-Type"))
		w.Header().Set("Retry-After", "7")
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(code)
		_, _ = fmt.Fprintf(w, `{"kind":"Status","apiVersion":"v1","status":"Failure","code":%d}`, code)
	}))
	t.Cleanup(server.Close)
	return testpki.Must(kube.Connect(&rest.Config{Host: server.URL})), seen
}

func TestEachCallIsOneRequestToItsPath(t *testing.T) {
	conn, seen := refusing(t, http.StatusServiceUnavailable)
	ctx, object := t.Context(), new(certv1.CertificateSigningRequest)
	requests, namespaced := kube.CSRs().On(conn, ""), kube.Nodes().On(conn, "ns")
	_, _ = requests.Create(ctx, object, metav1.CreateOptions{})
	_, _ = requests.Watch(ctx, metav1.ListOptions{FieldSelector: "a=b", ResourceVersion: "5"})
	_, _ = requests.UpdateApproval(ctx, "a", object, metav1.UpdateOptions{})
	_, _ = requests.Update(ctx, &certv1.CertificateSigningRequest{ObjectMeta: metav1.ObjectMeta{Name: "b"}}, metav1.UpdateOptions{})
	_ = requests.Delete(ctx, "b", metav1.DeleteOptions{})
	_, _ = namespaced.Get(ctx, "a", metav1.GetOptions{})
	_, _ = namespaced.List(ctx, metav1.ListOptions{Limit: 5})
	_, _ = namespaced.Patch(ctx, "a", types.MergePatchType, []byte("{}"), metav1.PatchOptions{FieldManager: "us"}, "status")

	const path, protobuf = "/apis/certificates.k8s.io/v1/certificatesigningrequests", "application/vnd.kubernetes.protobuf"
	for _, want := range []string{
		"POST " + path + " " + protobuf,
		"GET " + path + "?fieldSelector=a%3Db&resourceVersion=5&watch=true ",
		"PUT " + path + "/a/approval " + protobuf,
		"PUT " + path + "/b " + protobuf,
		"DELETE " + path + "/b " + protobuf,
		"GET /api/v1/namespaces/ns/nodes/a ",
		"GET /api/v1/namespaces/ns/nodes?limit=5 ",
		"PATCH /api/v1/namespaces/ns/nodes/a/status?fieldManager=us application/merge-patch+json",
	} {
		if len(seen) == 0 {
			t.Fatalf("not sent: %s", want)
		}
		if got := <-seen; got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestRetryAfterReachesTheCaller(t *testing.T) {
	for _, code := range []int{http.StatusTooManyRequests, http.StatusServiceUnavailable} {
		conn, _ := refusing(t, code)
		nodes := kube.Nodes().On(conn, "")
		_, listErr := nodes.List(t.Context(), metav1.ListOptions{})
		_, watchErr := nodes.Watch(t.Context(), metav1.ListOptions{})
		for _, err := range []error{listErr, watchErr} {
			if got := retry.After(err); got != 7*time.Second || !retry.IsBusy(err) {
				t.Errorf("%v asks for %v", err, got)
			}
		}
	}
}

func TestPingTakesARefusalForAnAnswer(t *testing.T) {
	for code, answers := range map[int]bool{http.StatusOK: true, http.StatusForbidden: true, http.StatusTooManyRequests: true, http.StatusBadGateway: false} {
		conn, seen := refusing(t, code)
		if err := conn.Ping(t.Context()); (err == nil) != answers || <-seen != "GET /version " {
			t.Errorf("%d gives %v", code, err)
		}
	}
}

func TestCredentialsAreReadAfreshOverOneConnection(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var server *fake.Server
		var kubeconfig []byte
		var dials atomic.Int32
		rebuild := func() {
			cluster := fake.New(fake.Config{})
			cluster.SetAddresses("a")
			server = cluster.Serve(nil)
			kubeconfig = server.AdminKubeconfig()
			t.Cleanup(server.Close)
		}
		rebuild()
		conn := testpki.Must(kube.Open(func() (*rest.Config, error) {
			config, err := clientcmd.RESTConfigFromKubeConfig(kubeconfig)
			if dial := server.Dial; err == nil {
				config.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
					dials.Add(1)
					return dial(ctx, network, address)
				}
			}
			return config, err
		}))
		defer conn.CloseIdle()
		nodes := kube.Nodes().On(conn, "")
		want := func(what string, works bool, wantDials int32) {
			t.Helper()
			if _, err := nodes.Get(t.Context(), "a", metav1.GetOptions{}); (err == nil) != works || dials.Load() != wantDials {
				t.Fatalf("%s: %d dials: %v", what, dials.Load(), err)
			}
		}
		want("at first", true, 1)
		server.RevokeTokens()
		want("a revoked token", false, 1)
		kubeconfig = server.AdminKubeconfig()
		want("a new token", true, 1)
		kubeconfig = []byte("{")
		time.Sleep(time.Second)
		want("a damaged kubeconfig", false, 1)
		rebuild()
		want("a new CA", true, 2)
	})
}

// A handler is a server without a socket.
type handler func(http.ResponseWriter, *http.Request)

func (h handler) RoundTrip(request *http.Request) (*http.Response, error) {
	recorder := httptest.NewRecorder()
	h(recorder, request)
	return recorder.Result(), nil
}

func TestRequestsFollowTheServerToANewAddress(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		host, got := "https://old.invalid/prefix", ""
		conn := testpki.Must(kube.Open(func() (*rest.Config, error) {
			return &rest.Config{Host: host, Transport: handler(func(_ http.ResponseWriter, r *http.Request) { got = r.URL.String() })}, nil
		}))
		host = "https://new.invalid:6443"
		time.Sleep(time.Second)
		if err := conn.Ping(t.Context()); err != nil || got != host+"/version" {
			t.Errorf("asked %s: %v", got, err)
		}
	})
}

func TestAPatientConnWaitsForABusyServerButNotForEver(t *testing.T) {
	for busyFor, created := range map[time.Duration]bool{time.Minute: true, time.Hour: false} {
		synctest.Test(t, func(t *testing.T) {
			began, logged := time.Now(), 0
			conn := testpki.Must(kube.Connect(&rest.Config{Host: "https://api.invalid", Transport: handler(func(w http.ResponseWriter, r *http.Request) {
				body, _ := io.ReadAll(r.Body)
				if time.Since(began) < busyFor {
					w.WriteHeader(http.StatusTooManyRequests)
					return
				}
				w.Header().Set("Content-Type", r.Header.Get("Content-Type"))
				_, _ = w.Write(body)
			})}))
			nodes := kube.Nodes().On(conn.Patient(func(error) { logged++ }), "")
			node, err := nodes.Create(t.Context(), &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "a"}}, metav1.CreateOptions{})
			if (node.Name == "a") != created || apierrors.IsTooManyRequests(err) == created || logged != 1 || time.Since(began) > 2*time.Minute {
				t.Errorf("after %v, logged %d times: %v", time.Since(began), logged, err)
			}
		})
	}
}
